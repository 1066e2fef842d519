"""Each tensor's statistics at the few steps that rules judge. A long run's columns are large, so each is read once."""

from __future__ import annotations

from contextlib import suppress
from functools import cached_property

import numpy as np

from tensortap.core.errors import FormatError, TensorUnavailableForStep
from tensortap.core.modes import ModeKeys
from tensortap.trials.analysis.certain_steps import CertainSteps
from tensortap.trials.analysis.samples import Samples
from tensortap.trials.analysis.stored import columns_of, first_shape
from tensortap.trials.analysis.tensor_series import Parts
from tensortap.trials.reader.series import can_give, series_of, stores
from tensortap.trials.reader.timeline import Ints
from tensortap.trials.reader.trial import TrialReader

_FIRST_SAMPLES = 8
_MOST_SAMPLES = 128
_MOST_FULL_TENSORS = 16


class SampledTensors:
    """Reads the steps of one mode before `stop`."""

    def __init__(self, trial: TrialReader, mode: ModeKeys, stop: int) -> None:
        self._trial = trial
        self._mode = mode
        self._stop = stop
        self._read: set[str] = set()
        self._shapes: dict[str, tuple[int, ...] | None] = {}
        self._parts: dict[tuple[object, ...], Parts] = {}
        self._last_choice: tuple[Ints, Ints] = (np.empty(0, np.int64), np.empty(0, np.int64))

    def shape(self, name: str) -> tuple[int, ...] | None:
        """See `first_shape`."""
        self.read_ahead(name)
        if name not in self._shapes:
            self._shapes[name] = first_shape(self._trial.tensor(name), self._mode)
        return self._shapes[name]

    def samples(self, name: str, statistic: str, worker: str | None) -> Samples:
        """Empty if the statistic was not recorded."""
        tensor = self._trial.tensor(name)
        if not tensor.has_statistic(statistic):
            return Samples()
        self.read_ahead(name)
        is_full = tensor.has_values and not tensor.is_scalar
        if is_full and not (tensor.statistics and tensor._stores(statistic)):
            return self._from_full_tensors(name, statistic, worker)
        columns = columns_of(self._trial, name)
        # Statistics that are stored in the same columns share one read.
        stored = tuple(stores(column, statistic) for column in columns)
        is_computed = not is_full and stored != tuple(can_give(column, statistic) for column in columns)
        key = name, worker, statistic if is_computed else stored
        if key not in self._parts:
            self._parts[key] = self._thinned(tensor._fields_over(statistic, self._mode, worker, stored_only=is_full))
        return Samples(*series_of(statistic, self._parts[key]))

    def read_ahead(self, name: str) -> None:
        """Takes what most rules ask for while the reader still holds the tensor's columns."""
        if name in self._read:
            return
        self._read.add(name)
        tensor = self._trial.tensor(name)
        with suppress(FormatError):  # it is raised again for the rule that needs the damaged part
            if tensor.statistics and tensor._stores("l2"):
                self.samples(name, "l2", None)
                self.shape(name)

    def _thinned(self, parts: Parts) -> Parts:
        if not parts:
            return []
        chosen = self._choose(np.sort(np.concatenate([steps for steps, _ in parts]), kind="stable"))
        thinned: Parts = []
        for steps, fields in parts:
            rows = np.searchsorted(steps, chosen).clip(max=len(steps) - 1)
            rows = rows[steps[rows] == chosen]
            thinned.append((steps[rows], {name: values[rows] for name, values in fields.items()}))
        return thinned

    def _choose(self, steps: Ints) -> Ints:
        """The steps that are judged, of these sorted ones. Most tensors were saved at the same steps."""
        if not np.array_equal(steps, self._last_choice[0]):
            certain = self._certain_steps.of(steps[steps < self._stop])
            self._last_choice = steps, certain[_spread(len(certain), _MOST_SAMPLES)]
        return self._last_choice[1]

    @cached_property
    def _certain_steps(self) -> CertainSteps:
        return CertainSteps(self._trial)

    def _from_full_tensors(self, name: str, statistic: str, worker: str | None) -> Samples:
        tensor = self._trial.tensor(name)
        found = {}
        steps = [step for step in tensor.steps(self._mode) if step < self._stop]
        for index in _spread(len(steps), _MOST_FULL_TENSORS):
            try:
                found[steps[index]] = tensor.reduction_value(steps[index], statistic, self._mode, worker)
            except TensorUnavailableForStep:
                continue  # another worker saved that step
        return Samples(np.array(list(found), np.int64), np.array(list(found.values()), np.float64))


def _spread(count: int, most: int) -> Ints:
    """The indices of the first few, and of others evenly up to the last."""
    if count <= most:
        return np.arange(count)
    return np.union1d(np.arange(_FIRST_SAMPLES), np.linspace(0, count - 1, most - _FIRST_SAMPLES).astype(np.int64))
