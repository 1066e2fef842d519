"""One tensor's statistics and histograms, with each column read once and a bound on the full tensors that are read."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tensortap.core.format.segment import Column
from tensortap.core.kinds import Kind
from tensortap.core.modes import ModeKeys
from tensortap.core.statistics import BIN_FIELDS, HISTOGRAM, Fields, Floats, fields_of
from tensortap.trials.analysis.curves import scalar_curve
from tensortap.trials.reader.cache import in_parallel
from tensortap.trials.reader.records import TEXT, Records, Stored, has_values
from tensortap.trials.reader.series import DIVISORS, VALUE, derived, groups_of, stores
from tensortap.trials.reader.snapshot import Snapshot, Wanted
from tensortap.trials.reader.tensor import TensorReader
from tensortap.trials.reader.timeline import Ints

SCALARS = (Kind.LOSS, Kind.LEARNING_RATE, Kind.METRIC, Kind.SCALAR)
_COMPUTED = ("moments", "zeros", "units", "l1")
#: Of a whole trial. Each tensor gets an equal share, and at least `_FEWEST_READS`.
_MOST_READS = 20_000
_MOST_ELEMENTS = 1 << 28
_FEWEST_READS = 3
_MOST_ELEMENTS_IN_PARALLEL = 1 << 20

Parts = list[tuple[Ints, Fields]]


class Series(NamedTuple):
    steps: Ints = np.empty(0, np.int64)
    values: Floats = np.empty(0)

    def __bool__(self) -> bool:
        return bool(len(self.steps))

    def where(self, kept: Any) -> Series:
        return Series(self.steps[kept], self.values[kept])


class Histogram(NamedTuple):
    step: int
    low: float
    high: float
    counts: list[int]


def spread(count: int, most: int) -> Ints:
    """At most `most` indices, spread evenly from the first to the last."""
    return np.unique(np.linspace(count - 1, 0, min(count, most)).round().astype(np.int64))


class TensorSeries:
    """`among` is the number of tensors that share the bound. `passed_over` tells whether that left out any step."""

    def __init__(self, tensor: TensorReader, mode: ModeKeys, worker: str | None, among: int) -> None:
        self.tensor = tensor
        self.info = tensor.info
        self.passed_over = False
        self._mode = mode
        self._worker = worker
        self._among = among
        self._columns = tensor._index.read(lambda view: view.columns(tensor.name))
        self._stored: dict[tuple[bool, ...], Parts] = {}
        self._series: dict[str, Series] = {}

    @property
    def is_scalar(self) -> bool:
        """A loss with one value for each sample counts as their mean."""
        return self.info.kind is Kind.LOSS or (self.tensor.is_scalar and self.tensor.has_values)

    def series(self, statistic: str) -> Series:
        """A statistic by step, or else `rms` or `zero_share`. Empty if it is not available."""
        if statistic not in self._series:
            with np.errstate(all="ignore"):
                self._series[statistic] = self._read(statistic)
        return self._series[statistic]

    def histograms(self, most: int) -> list[Histogram]:
        parts = self._stored_parts(HISTOGRAM) or self._from_values((HISTOGRAM,), most)
        rows = _joined(parts, lambda fields: np.stack([fields[name] for name in ("low", "high", *BIN_FIELDS)], 1))
        if not rows:
            return []
        rows = rows.where(np.isfinite(rows.values).all(axis=1))
        kept = spread(len(rows.steps), most)
        return [
            Histogram(step, low, high, list(map(int, counts)))
            for step, (low, high, *counts) in zip(rows.steps[kept].tolist(), rows.values[kept].tolist(), strict=True)
        ]

    def _read(self, statistic: str) -> Series:
        if statistic == VALUE:
            is_there = self.tensor.has_statistic("mean")
            return Series(*scalar_curve(self.tensor, self._mode, self._worker)) if is_there else Series()
        if statistic == "rms":
            mean = self.series("mean")
            std = self.series("std")
            alike = np.array_equal(mean.steps, std.steps)
            return Series(mean.steps, np.hypot(mean.values, std.values)) if alike else Series()
        if statistic == "zero_share":
            return _joined(self._parts("zero_count"), lambda fields: fields["zeros"] / np.maximum(fields["count"], 1))
        parts = self._parts(statistic)
        found = _joined(parts, lambda fields: derived(statistic, fields))
        if statistic in ("dead_units", "saturated"):  # a unit that is NaN is neither dead nor alive
            nans = self.series("nan_count")
            return Series(
                found.steps, np.where(np.isin(found.steps, nans.steps[nans.values > 0]), np.nan, found.values)
            )
        if divisor := DIVISORS.get(statistic):
            return found.where(_joined(parts, lambda fields: fields[divisor]).values != 0)
        if not np.isfinite(found.values).all() and all(isinstance(fields, dict) for _, fields in parts):
            return found.where(_joined(parts, lambda fields: fields["count"]).values != 0)
        return found

    def _parts(self, statistic: str) -> Parts:
        """Where values were saved without the statistic, as beside the health record, it is computed from them."""
        parts = self._stored_parts(statistic)
        lacks = any(_has_numbers(column) and not stores(column, statistic) for column in self._columns)
        if not lacks or not set(groups_of(statistic)) <= set(_COMPUTED):
            return parts
        known = np.concatenate([np.empty(0, np.int64), *(steps for steps, _ in parts)])
        further = [(steps, fields, ~np.isin(steps, known)) for steps, fields in self._computed]
        return parts + [
            (steps[new], {name: one[new] for name, one in fields.items()}) for steps, fields, new in further
        ]

    def _stored_parts(self, statistic: str) -> Parts:
        def read(view: Snapshot) -> Parts:
            found = self._over(view, lambda column: stores(column, statistic))
            # smdebug's statistics are a read for each step.
            return [
                (steps, records.fields)
                for records, steps in (one if isinstance(one[0], Stored) else self._some(*one, 1) for one in found)
            ]

        key = tuple(stores(column, statistic) for column in self._columns)
        if key not in self._stored:
            self._stored[key] = self.tensor._index.read(read)
        return self._stored[key]

    @cached_property
    def _computed(self) -> Parts:
        return self._from_values(_COMPUTED)

    def _from_values(self, groups: tuple[str, ...], most: int = 0) -> Parts:
        def summaries(view: Snapshot, records: Records, steps: Ints) -> tuple[Ints, Fields]:
            def summary(row: int) -> list[float]:
                return [math.prod(records.shape(row)), *records.summary(row, groups, view.store)]

            elements = math.prod(records.shape(0))
            records, steps = self._some(records, steps, elements, most)
            rows = range(len(steps))
            is_small = elements <= _MOST_ELEMENTS_IN_PARALLEL
            table = np.array(in_parallel(summary, rows, view.store) if is_small else list(map(summary, rows)))
            return steps, dict(zip(("count", *fields_of(groups)), table.T, strict=True))

        return self.tensor._index.read(lambda view: [summaries(view, *one) for one in self._over(view, _has_numbers)])

    def _over(self, view: Snapshot, wanted: Wanted) -> list[tuple[Records, Ints]]:
        return self.tensor._over(view, self._mode, self._worker, wanted, "") if any(map(wanted, self._columns)) else []

    def _some(self, records: Records, steps: Ints, elements: int, most: int = 0) -> tuple[Records, Ints]:
        allowed = max(_FEWEST_READS, min(_MOST_READS, _MOST_ELEMENTS // max(elements, 1)) // self._among)
        rows = spread(len(steps), min(allowed, most or allowed))
        self.passed_over |= not most and len(rows) < len(steps)
        return records.take(rows), steps[rows]


def _has_numbers(column: Column) -> bool:
    return has_values(column) and column.dtype != TEXT


def _joined(parts: Sequence[tuple[Ints, Fields]], get: Callable[[Fields], Floats]) -> Series:
    if len(parts) < 2:
        return Series(parts[0][0], get(parts[0][1])) if parts else Series()
    steps = np.concatenate([steps for steps, _ in parts])
    order = np.argsort(steps)
    return Series(steps[order], np.concatenate([get(fields) for _, fields in parts])[order])
