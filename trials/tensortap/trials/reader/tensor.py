"""Reads one tensor of a trial, over all its steps."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensortap.core.errors import ShapeUnavailableForStep, TensorUnavailableForStep
from tensortap.core.format import limits
from tensortap.core.format.segment import Column
from tensortap.core.kinds import TensorInfo
from tensortap.core.modes import ModeKeys
from tensortap.core.statistics import BIN_FIELDS, HISTOGRAM, Fields, Floats
from tensortap.trials.reader.cache import in_parallel
from tensortap.trials.reader.records import Records, has_shape, has_values
from tensortap.trials.reader.scopes import ScopedIndex
from tensortap.trials.reader.series import VALUE, can_give, derived, fields_for, series_of, statistic_named, stores
from tensortap.trials.reader.snapshot import Snapshot, Wanted
from tensortap.trials.reader.timeline import Ints, as_mode, is_ascending

GLOBAL = ModeKeys.GLOBAL
_SETTINGS = {"values": "set save_raw_tensor", VALUE: "set save_raw_tensor", "shape": "set save_shape"}


def _any(column: Column) -> bool:
    return True


class TensorReader:
    """Reads a tensor's data on demand. With no `worker`, the first worker that has the data answers."""

    def __init__(self, name: str, index: ScopedIndex) -> None:
        self.name = name
        self._index = index

    @property
    def info(self) -> TensorInfo:
        return self._index.read(lambda view: view.catalogue[self.name].info)

    @property
    def dtype(self) -> str:
        """The type in the framework. `value` gives float32 for types that NumPy lacks, such as bfloat16."""
        return self._index.read(lambda view: view.columns(self.name)[0].dtype)

    @property
    def has_values(self) -> bool:
        return self._index.read(lambda view: any(map(has_values, view.columns(self.name))))

    @property
    def is_scalar(self) -> bool:
        return self._index.read(lambda view: all(not c.ndim or VALUE in c.fields for c in view.columns(self.name)))

    @property
    def statistics(self) -> tuple[str, ...]:
        """The statistics that the config asked for and that were saved."""

        def saved(view: Snapshot) -> tuple[str, ...]:
            columns = view.columns(self.name)
            asked = view.catalogue[self.name].statistics
            return tuple(name for name in asked if any(stores(column, name) for column in columns))

        return self._index.read(saved)

    def has_statistic(self, statistic: str) -> bool:
        """Whether `series` or `histogram` can give it, from what was stored or from the values."""
        statistic = HISTOGRAM if statistic == HISTOGRAM else statistic_named(statistic)
        return self._index.read(lambda view: any(can_give(column, statistic) for column in view.columns(self.name)))

    def steps(self, mode: ModeKeys = GLOBAL, show_incomplete_steps: bool = False) -> list[int]:
        """The saved steps: if the tensor has values, only those with values. `series` may have more."""
        return list(self._steps(mode, show_incomplete_steps, values_only=True).tolist())

    def _steps(self, mode: ModeKeys, show_incomplete_steps: bool, values_only: bool) -> Ints:
        def steps(view: Snapshot) -> Ints:
            saved = self._counted(view) if values_only else _any
            found = [r.keys for worker in view.holders(self.name) for r in view.records(self.name, worker, saved)]
            numbers = view.timeline.select(np.concatenate([np.empty(0, np.int64), *found]), mode)[0]
            return numbers if show_incomplete_steps else numbers[numbers < view.complete_below(mode)]

        mode = as_mode(mode)
        return self._index.read(steps)

    def prev_steps(self, step: int, n: int | None = None, mode: ModeKeys = GLOBAL) -> list[int]:
        """The last `n` saved steps up to and including `step`."""
        steps = [saved for saved in self.steps(mode) if saved <= step]
        return steps[-n:] if n else steps

    def workers(self, step_num: int, mode: ModeKeys = GLOBAL) -> list[str]:
        def workers(view: Snapshot) -> list[str]:
            key = view.key(step_num, as_mode(mode))
            return [
                worker
                for worker in view.sources(self.name, None)
                if any(
                    records.row(key) is not None for records in view.own_records(self.name, worker, self._counted(view))
                )
            ]

        return self._index.read(workers)

    def value(self, step_num: int, mode: ModeKeys = GLOBAL, worker: str | None = None) -> NDArray[Any]:
        def value(view: Snapshot) -> NDArray[Any]:
            return self._at(view, step_num, mode, worker, has_values, "values")[0].value(0, view.store)

        return self._index.read(value)

    def values(self, mode: ModeKeys = GLOBAL, worker: str | None = None) -> dict[int, NDArray[Any]]:
        def values(view: Snapshot) -> dict[int, NDArray[Any]]:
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
            return self._index.read(lambda view: self._at(view, step_num, mode, worker, has_shape, "shape")[0].shape(0))
        except TensorUnavailableForStep as error:
            raise ShapeUnavailableForStep(str(error), tname=self.name, step=step_num, mode=error.mode) from None

    def reduction_value(
        self, step_num: int, reduction_name: str, mode: ModeKeys = GLOBAL, worker: str | None = None, abs: bool = False
    ) -> float:
        statistic = statistic_named(reduction_name, abs)
        return np.float64(derived(statistic, self._fields_at(step_num, mode, worker, statistic))[0])

    def reduction_values(
        self, step_num: int, mode: ModeKeys = GLOBAL, worker: str | None = None
    ) -> dict[tuple[str, bool], float]:
        """The statistics saved at a step, by name and by whether they are of the absolute values."""
        found = self._index.read(lambda view: self._at(view, step_num, mode, worker, _any, "statistics"))
        return {
            (name.removeprefix("abs_"), name.startswith("abs_")): np.float64(derived(name, records.fields)[0])
            for name in self.statistics
            for records in found
            if name != HISTOGRAM and stores(records.column, name)
        }

    def histogram(self, step_num: int, mode: ModeKeys = GLOBAL, worker: str | None = None) -> tuple[Ints, Floats]:
        """Counts and bin edges, as from `numpy.histogram`, of the finite values."""
        fields = self._fields_at(step_num, mode, worker, HISTOGRAM)
        counts = np.nan_to_num([fields[name][0] for name in BIN_FIELDS]).clip(0, limits.ELEMENTS).astype(np.int64)
        return counts, np.linspace(fields["low"][0], fields["high"][0], len(counts) + 1)

    def series(self, statistic: str = VALUE, mode: ModeKeys = GLOBAL, worker: str | None = None) -> tuple[Ints, Floats]:
        """The steps at which a statistic is known, and its value at each. `"value"` is for scalars, such as losses."""
        statistic = statistic_named(statistic)
        return series_of(statistic, self._fields_over(statistic, mode, worker))

    def _counted(self, view: Snapshot) -> Wanted:
        return has_values if any(map(has_values, view.columns(self.name))) else _any

    def _stores(self, statistic: str) -> bool:
        """Whether the statistic is known at some step without reading the values."""
        return self._index.read(lambda view: any(stores(column, statistic) for column in view.columns(self.name)))

    def _fields_over(
        self, statistic: str, mode: ModeKeys, worker: str | None, stored_only: bool = False
    ) -> list[tuple[Ints, Fields]]:
        """Runs of steps, each with the fields that give the statistic there."""
        gives = stores if stored_only else can_give

        def fields(view: Snapshot) -> list[tuple[Ints, Fields]]:
            parts = self._over(view, mode, worker, lambda column: gives(column, statistic), statistic, statistic)
            return [(steps, fields_for(records, statistic, view.store)) for records, steps in parts]

        return self._index.read(fields)

    def _fields_at(self, step: int, mode: ModeKeys, worker: str | None, statistic: str) -> Fields:
        def fields(view: Snapshot) -> Fields:
            found = self._at(view, step, mode, worker, lambda column: can_give(column, statistic), statistic)
            return fields_for(max(found, key=lambda records: stores(records.column, statistic)), statistic, view.store)

        return self._index.read(fields)

    def _at(
        self, view: Snapshot, step: int, mode: ModeKeys, worker: str | None, wanted: Wanted, what: str
    ) -> list[Records]:
        """One worker's records at a step, each cut down to that row."""
        mode = as_mode(mode)
        sources = view.sources(self.name, worker)
        key = view.key(step, mode)
        keys = [np.empty(0, np.int64)]
        for source in sources:
            found = view.records(self.name, source, wanted)
            if here := [records.take(np.array([row])) for records in found if (row := records.row(key)) is not None]:
                return here
            keys += [records.keys for records in found]
        view.refuse_if_damaged(step, mode)
        self._require(view, wanted, what, step, mode)
        hint = view.hint(view.timeline.select(np.concatenate(keys), mode)[0], step, mode)
        by = f" by {worker}" if worker else ""
        raise TensorUnavailableForStep(
            f"{self.name} was not saved{by} at {mode.name} step {step} with its {what}.{hint}",
            **self._about(view, step, mode),
        )

    def _over(
        self, view: Snapshot, mode: ModeKeys, worker: str | None, wanted: Wanted, what: str, prefer: str = "count"
    ) -> list[tuple[Records, Ints]]:
        """One worker's records in a mode, with their step numbers, and no step twice."""
        mode = as_mode(mode)
        sources = view.sources(self.name, worker)
        self._require(view, wanted, what, None, mode)
        columns = sorted(filter(wanted, view.columns(self.name)), key=lambda column: not stores(column, prefer))
        for source in sources:
            parts: list[tuple[Records, Ints]] = []
            for records in self._one_by_one(view, source, columns):
                steps, rows = view.timeline.select(records.keys, mode)
                if parts:
                    is_new = ~np.isin(steps, np.concatenate([earlier for _, earlier in parts]))
                    steps = steps[is_new]
                    rows = rows[is_new]
                if len(steps):
                    is_whole = len(rows) == len(records.keys) and is_ascending(rows)
                    parts.append((records if is_whole else records.take(rows), steps))
                if sum(len(taken) for _, taken in parts) == view.timeline.count(mode):  # no column can add a step
                    break
            if parts:
                return parts
        return []

    def _one_by_one(self, view: Snapshot, worker: str, columns: list[Column]) -> Iterator[Records]:
        """Reads a column only when it is reached. Those with the same fields, as shards have, are read together."""
        alike: dict[tuple[str, tuple[str, ...]], set[Column]] = {}
        for column in columns:
            alike.setdefault((column.name, column.fields), set()).add(column)
        for some in alike.values():
            yield from view.records(self.name, worker, some.__contains__)

    def _require(self, view: Snapshot, wanted: Wanted, what: str, step: int | None, mode: ModeKeys) -> None:
        if not any(map(wanted, view.columns(self.name))):
            saved = ", ".join(view.catalogue[self.name].statistics) or "its shape"
            fix = _SETTINGS.get(what, f"add {what} to the reductions")
            raise TensorUnavailableForStep(
                f"{self.name} was saved without its {what}. It has {saved}: see series() and reduction_value(). "
                f"To get more, {fix} in a collection that holds it.",
                **self._about(view, step, mode),
            )

    def _about(self, view: Snapshot, step: int | None, mode: ModeKeys) -> dict[str, Any]:
        has_reductions = bool(view.catalogue[self.name].statistics)
        return {"tname": self.name, "step": step, "mode": mode, "has_reductions": has_reductions}
