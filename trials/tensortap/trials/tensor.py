"""One tensor of a trial, over all its steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensortap.core.errors import ShapeUnavailableForStep, TensorUnavailableForStep
from tensortap.core.format.segment import Column
from tensortap.core.kinds import TensorInfo
from tensortap.core.modes import ModeKeys
from tensortap.core.statistics import BIN_FIELDS, HISTOGRAM, STATISTICS, Fields, Floats, derive
from tensortap.trials.cache import in_parallel
from tensortap.trials.index import Index
from tensortap.trials.records import Records, has_values
from tensortap.trials.series import VALUE, can_give, fields_for, statistic_named, stores
from tensortap.trials.timeline import Ints, as_mode
from tensortap.trials.view import View

GLOBAL = ModeKeys.GLOBAL
Wanted = Callable[[Column], bool]


def _any(column: Column) -> bool:
    return True


class Tensor:
    """Nothing is read until it is asked for. With no `worker`, the first worker that has the data answers."""

    def __init__(self, name: str, index: Index) -> None:
        self.name, self._index = name, index

    def __repr__(self) -> str:
        return f"Tensor({self.name!r})"

    @property
    def info(self) -> TensorInfo:
        return self._index.read(lambda view: view.catalogue[self.name].info)

    @property
    def dtype(self) -> str:
        """As the framework had it. `value` gives float32 for types that NumPy lacks, such as bfloat16."""
        return self._index.read(lambda view: view.columns(self.name)[0].dtype)

    @property
    def has_values(self) -> bool:
        return self._index.read(lambda view: any(map(has_values, view.columns(self.name))))

    @property
    def is_scalar(self) -> bool:
        return self._index.read(lambda view: all(not column.ndim for column in view.columns(self.name)))

    @property
    def statistics(self) -> tuple[str, ...]:
        """Those that the config asked for and that were saved."""

        def saved(view: View) -> tuple[str, ...]:
            columns, asked = view.columns(self.name), view.catalogue[self.name].statistics
            return tuple(name for name in asked if any(stores(column, _groups(name)) for column in columns))

        return self._index.read(saved)

    def has_statistic(self, statistic: str) -> bool:
        """Whether `series` can give it, from what was stored or from the values."""
        groups = _groups(statistic_named(statistic))
        return self._index.read(lambda view: any(can_give(column, groups) for column in view.columns(self.name)))

    def steps(self, mode: ModeKeys = GLOBAL, show_incomplete_steps: bool = False) -> list[int]:
        def steps(view: View) -> list[int]:
            found = [r.keys for worker in view.sources(self.name, None) for r in view.records(self.name, worker, _any)]
            numbers = view.timeline.select(np.concatenate([np.empty(0, np.int64), *found]), mode)[0]
            return list((numbers if show_incomplete_steps else numbers[numbers < view.complete_below(mode)]).tolist())

        mode = as_mode(mode)
        return self._index.read(steps)

    def prev_steps(self, step: int, n: int | None = None, mode: ModeKeys = GLOBAL) -> list[int]:
        """The last `n` saved steps up to and including `step`."""
        steps = [saved for saved in self.steps(mode) if saved <= step]
        return steps[-n:] if n else steps

    def workers(self, step_num: int, mode: ModeKeys = GLOBAL) -> list[str]:
        def workers(view: View) -> list[str]:
            key = view.key(step_num, as_mode(mode))
            return [
                worker.name
                for worker in view.sources(self.name, None)
                if any(records.row(key) is not None for records in worker.records(self.name, _any))
            ]

        return self._index.read(workers)

    def value(self, step_num: int, mode: ModeKeys = GLOBAL, worker: str | None = None) -> NDArray[Any]:
        def value(view: View) -> NDArray[Any]:
            return self._at(view, step_num, mode, worker, has_values, "values")[0].value(0, view.store)

        return self._index.read(value)

    def values(self, mode: ModeKeys = GLOBAL, worker: str | None = None) -> dict[int, NDArray[Any]]:
        def values(view: View) -> dict[int, NDArray[Any]]:
            places: dict[int, tuple[Records, int]] = {}
            for records, steps in self._over(view, mode, worker, has_values, "values"):
                places.update({step: (records, row) for row, step in enumerate(steps.tolist())})
            steps_in_order = sorted(places)
            arrays = in_parallel(
                lambda step: places[step][0].value(places[step][1], view.store), steps_in_order, view.store
            )
            return dict(zip(steps_in_order, arrays, strict=True))

        return self._index.read(values)

    def shape(self, step_num: int, mode: ModeKeys = GLOBAL, worker: str | None = None) -> tuple[int, ...]:
        try:
            return self._index.read(lambda view: self._at(view, step_num, mode, worker, _any, "shape")[0].shape(0))
        except TensorUnavailableForStep as error:
            raise ShapeUnavailableForStep(*error.args) from None

    def reduction_value(
        self, step_num: int, reduction_name: str, mode: ModeKeys = GLOBAL, worker: str | None = None, abs: bool = False
    ) -> float:
        statistic = statistic_named(reduction_name, abs)
        return float(_derived(statistic, self._fields_at(step_num, mode, worker, statistic))[0])

    def reduction_values(
        self, step_num: int, mode: ModeKeys = GLOBAL, worker: str | None = None
    ) -> dict[tuple[str, bool], float]:
        """The statistics saved at a step, by name and by whether they are of the absolute values."""
        found = self._index.read(lambda view: self._at(view, step_num, mode, worker, _any, "statistics"))
        return {
            (name.removeprefix("abs_"), name.startswith("abs_")): float(derive(name, records.fields)[0])
            for name in self.statistics
            for records in found
            if name != HISTOGRAM and stores(records.column, _groups(name))
        }

    def histogram(self, step_num: int, mode: ModeKeys = GLOBAL, worker: str | None = None) -> tuple[Ints, Floats]:
        """Counts and bin edges, as from `numpy.histogram`, of the finite values."""
        fields = self._fields_at(step_num, mode, worker, HISTOGRAM)
        counts = np.array([fields[name][0] for name in BIN_FIELDS], np.int64)
        return counts, np.linspace(fields["low"][0], fields["high"][0], len(counts) + 1)

    def series(self, statistic: str = VALUE, mode: ModeKeys = GLOBAL, worker: str | None = None) -> tuple[Ints, Floats]:
        """The steps at which a statistic is known, and its value at each. `"value"` is for scalars, such as losses."""
        statistic = statistic_named(statistic)
        groups = _groups(statistic)

        def series(view: View) -> tuple[Ints, Floats]:
            parts = self._over(view, mode, worker, lambda column: can_give(column, groups), statistic, groups)
            steps = np.concatenate([np.empty(0, np.int64), *(steps for _, steps in parts)])
            values = [_derived(statistic, fields_for(records, groups, view.store)) for records, _ in parts]
            order = np.argsort(steps, kind="stable")
            return steps[order], np.concatenate([np.empty(0), *values])[order]

        return self._index.read(series)

    def _fields_at(self, step: int, mode: ModeKeys, worker: str | None, statistic: str) -> Fields:
        groups = _groups(statistic)

        def fields(view: View) -> Fields:
            found = self._at(view, step, mode, worker, lambda column: can_give(column, groups), statistic)
            return fields_for(max(found, key=lambda records: stores(records.column, groups)), groups, view.store)

        return self._index.read(fields)

    def _at(
        self, view: View, step: int, mode: ModeKeys, worker: str | None, wanted: Wanted, what: str
    ) -> list[Records]:
        """One worker's records at a step, each cut down to that row."""
        mode = as_mode(mode)
        sources = view.sources(self.name, worker)
        key, keys = view.key(step, mode), [np.empty(0, np.int64)]
        for source in sources:
            found = view.records(self.name, source, wanted)
            if here := [records.take(np.array([row])) for records in found if (row := records.row(key)) is not None]:
                return here
            keys += [records.keys for records in found]
        self._require(view, wanted, what)
        hint = view.hint(view.timeline.select(np.concatenate(keys), mode)[0], step, mode)
        by = f" by {worker}" if worker else ""
        raise TensorUnavailableForStep(
            f"{self.name} was not saved{by} at {mode.name} step {step} with its {what}.{hint}"
        )

    def _over(
        self, view: View, mode: ModeKeys, worker: str | None, wanted: Wanted, what: str, prefer: Sequence[str] = ()
    ) -> list[tuple[Records, Ints]]:
        """One worker's records in a mode, with their step numbers, and no step twice."""
        mode, sources = as_mode(mode), view.sources(self.name, worker)
        self._require(view, wanted, what)
        for source in sources:
            parts, taken = [], np.empty(0, np.int64)
            for records in sorted(view.records(self.name, source, wanted), key=lambda r: not stores(r.column, prefer)):
                steps, rows = view.timeline.select(records.keys, mode)
                if (new := ~np.isin(steps, taken)).any():
                    parts.append((records.take(rows[new]), steps[new]))
                    taken = np.concatenate([taken, steps])
            if parts:
                return parts
        return []

    def _require(self, view: View, wanted: Wanted, what: str) -> None:
        if not any(map(wanted, view.columns(self.name))):
            saved = ", ".join(view.catalogue[self.name].statistics) or "its shape"
            fix = "set save_raw_tensor" if what in ("values", VALUE) else f"add {what} to the reductions"
            raise TensorUnavailableForStep(
                f"{self.name} was saved without its {what}. It has {saved}: see series() and reduction_value(). "
                f"To get more, {fix} in a collection that holds it."
            )


def _groups(statistic: str) -> tuple[str, ...]:
    return (statistic,) if statistic in (VALUE, HISTOGRAM) else STATISTICS[statistic].groups


def _derived(statistic: str, fields: Fields) -> Floats:
    return fields[VALUE] if statistic == VALUE else derive(statistic, fields)
