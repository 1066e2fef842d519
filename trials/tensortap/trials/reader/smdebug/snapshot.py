"""A trial of smdebug's, as one listing found it."""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensortap.core.errors import FormatError, TensorUnavailableForStep
from tensortap.core.format.markers import LOST_AFTER_SECONDS
from tensortap.core.format.segment import STEP_FIELDS, Column, Listed
from tensortap.core.format.tensors import LOCATION_FIELDS
from tensortap.core.kinds import Kind
from tensortap.core.modes import ModeKeys
from tensortap.core.statistics import Floats
from tensortap.core.stores import Store
from tensortap.trials.gaps import NOTHING, Gap
from tensortap.trials.reader.cache import in_parallel
from tensortap.trials.reader.collection import SavedCollection
from tensortap.trials.reader.records import UNKNOWN_NDIM
from tensortap.trials.reader.series import as_given
from tensortap.trials.reader.smdebug import layers, names
from tensortap.trials.reader.smdebug.contents import SHAPE, VALUES, Known, SmdebugContents
from tensortap.trials.reader.smdebug.events import EventReader, Head
from tensortap.trials.reader.smdebug.listing import Listing, Place
from tensortap.trials.reader.smdebug.records import Row, SmdebugRecords
from tensortap.trials.reader.smdebug.settings import Collections
from tensortap.trials.reader.snapshot import Snapshot, Wanted
from tensortap.trials.reader.timeline import StepRange, Timeline
from tensortap.trials.text import by_numbers

#: smdebug writes nothing between saved steps. A job is lost after this many of its latest pauses, within limits.
_PAUSES = 3
_LATEST_STEPS = 8
_MOST_PATIENCE_SECONDS = 3600.0
#: Whatever their shape, as long as they hold one number. smdebug saved Python's numbers as arrays of one.
_SCALARS = (Kind.LOSS, Kind.METRIC, Kind.SCALAR, Kind.LEARNING_RATE)
_MOST_GAPS = 20
_MOST_TRIES = 3


class _Damaged(FormatError, TensorUnavailableForStep):
    """smdebug passes over a step whose event file is missing, and programs written for it expect to."""


def smdebug_snapshot(store: Store, index: Mapping[str, int], within: StepRange | None, earlier: object) -> Snapshot:
    listing = Listing.of(store, index)
    if not isinstance(earlier, SmdebugSnapshot):
        return SmdebugSnapshot(EventReader(store), listing, within, {})
    if listing == earlier.listing:
        return earlier
    return SmdebugSnapshot(earlier.reader, listing, within, earlier.known)


class SmdebugSnapshot(Snapshot):
    def __init__(self, reader: EventReader, listing: Listing, within: StepRange | None, known: Known) -> None:
        self.store = reader.store
        self.reader = reader
        self.listing = listing
        self.known = known
        self._contents = SmdebugContents(self.store, listing, within, known)
        self.worker_names = sorted({*listing.collections, *self._contents.last_steps}, key=by_numbers)
        self._records: dict[tuple[str, str], list[SmdebugRecords]] = {}
        self._damage = self._contents.damage
        if self._damage and not self._contents.tensors and not self.is_running:
            raise FormatError(next(iter(self._damage.values())))
        if self._damage and not self.is_running:
            first = next(iter(self._damage.values()))
            more = " and others, which trial.gaps lists,"
            warnings.warn(f"{first} What is in it{more * (len(self._damage) > 1)} is left out.", stacklevel=2)

    @cached_property
    def _collections(self) -> Collections | FormatError:
        """All workers have the same."""
        try:
            files = list(self.listing.collections.values())
            return Collections.read(self.store, *files[0]) if files else Collections()
        except FormatError as error:
            warnings.warn(f"{error} The trial is read without its collections.", stacklevel=2)
            return error

    @cached_property
    def catalogue(self) -> dict[str, Listed]:
        collections = Collections() if isinstance(self._collections, FormatError) else self._collections
        infos = names.describe(list(self._contents.tensors), collections)
        if collections.framework != "xgboost":
            infos = layers.place(infos, collections.framework in ("pytorch", ""), self._sample)
        return {info.name: Listed(info, (), self._contents.statistics(info.name)) for info in infos}

    @cached_property
    def timeline(self) -> Timeline:
        return Timeline([np.array(self._contents.steps, np.float64).reshape(-1, len(STEP_FIELDS))])

    @property
    def has_ended(self) -> bool:
        return self.listing.ended

    @property
    def is_running(self) -> bool:
        if self.has_ended or not self._latest_times:
            return False
        patience = max([LOST_AFTER_SECONDS, *_PAUSES * np.diff(self._latest_times)])
        return bool(abs(time.time() - self._latest_times[-1]) < min(patience, _MOST_PATIENCE_SECONDS))

    def status(self) -> tuple[str, str]:
        if self.has_ended:
            return "completed", "smdebug marked its end, but did not record whether the script succeeded."
        if self.is_running:
            return "running", ""
        return "lost", "smdebug never marked its end, and no step has come lately. It was probably killed."

    def last_sign_of_life(self) -> float:
        return max(self._latest_times, default=math.nan)

    def times(self) -> Floats:
        return np.array(in_parallel(self._time, self.timeline.globals.tolist(), self.store))

    def metadata(self) -> dict[str, Any]:
        return {"written_by": "smdebug", "framework": getattr(self._collections, "framework", "")}

    def gaps(self) -> list[Gap]:
        damage = [] if self.is_running else list(self._damage.items())
        gaps = [
            Gap(f"Global step {step}", reason, worker=worker, lost=True)
            for (step, worker), reason in damage[:_MOST_GAPS]
        ]
        if len(damage) > _MOST_GAPS:
            gaps.append(
                Gap(f"{len(damage) - _MOST_GAPS} more steps", "Their objects are damaged or missing too.", lost=True)
            )
        if self._contents.unnumbered:
            gaps.append(Gap("What was saved before a mode's first step", "smdebug gave it the step number -1."))
        if isinstance(self._collections, FormatError):
            gaps.append(Gap("The collections", str(self._collections)))
        if not (self.has_ended or self.is_running):
            gaps.append(Gap("The last step", "The process was ended before smdebug had written it.", lost=True))
        if not (self.catalogue or self.is_running):
            gaps.insert(0, Gap(NOTHING, "smdebug saved no step."))
        return gaps

    def collections(self) -> dict[str, SavedCollection]:
        return dict(self._saved_collections)

    @cached_property
    def _saved_collections(self) -> dict[str, SavedCollection]:
        if isinstance(self._collections, FormatError):
            raise self._collections
        return self._collections.saved(self.catalogue, self.store)

    def step_count(self, mode: ModeKeys) -> int:
        """Up to the last step that was saved. Those after it left no trace."""
        return self._contents.counts.get(mode, 0)

    def complete_below(self, mode: ModeKeys) -> float:
        if len(self.worker_names) < 2 or not self.is_running:
            return math.inf
        passed = min(self._contents.last_steps.get(worker, -1) for worker in self.worker_names)
        steps, rows = self.timeline.select(self.timeline.keys, mode)
        return float(min(steps[self.timeline.globals[rows] > passed], default=math.inf))

    def refuse_if_damaged(self, step: int, mode: ModeKeys) -> None:
        number = self._contents.global_steps.get((mode, step), step if mode is ModeKeys.GLOBAL else None)
        for worker in self.worker_names:
            if number is not None and (number, worker) in self._damage and not self.is_running:
                raise _Damaged(self._damage[number, worker], step=step, mode=mode)

    def holders(self, name: str) -> list[str]:
        return [worker for worker in self.worker_names if worker in self._contents.tensors.get(name, ())]

    def columns(self, name: str) -> list[Column]:
        return list(dict.fromkeys(one.column for worker in self.holders(name) for one in self._all(name, worker)))

    def own_records(self, name: str, worker: str, wanted: Wanted) -> list[SmdebugRecords]:
        return [records for records in self._all(name, worker) if wanted(records.column)]

    def _all(self, name: str, worker: str) -> list[SmdebugRecords]:
        if (name, worker) not in self._records:
            forms = self._contents.tensors[name].get(worker, {})
            self._records[name, worker] = [
                SmdebugRecords(self._column(name, form), np.array(keys), [rows[key] for key in keys], self.reader)
                for form, rows in sorted(forms.items(), key=lambda item: (item[0] != VALUES, item[0] == SHAPE))
                for keys in [sorted(rows)]
            ]
        return self._records[name, worker]

    def _column(self, name: str, form: str) -> Column:
        """The first record that can be read speaks for the others."""
        forms = self._contents.tensors[name].values()
        rows: list[Row] = next(list(one[form].values()) for one in forms if form in one)
        if form == SHAPE:
            return Column(name, "unknown", len(rows[0]), ())
        if form != VALUES:
            return Column(name, "unknown", UNKNOWN_NDIM, (as_given(form),))
        head = next(filter(None, map(self._head, rows[:_MOST_TRIES])), None)
        if head is None:
            return Column(name, "unknown", 1, LOCATION_FIELDS)
        is_scalar = self.catalogue[name].info.kind in _SCALARS and math.prod(head.shape) == 1
        return Column(name, head.dtype, 0 if is_scalar else len(head.shape), LOCATION_FIELDS)

    def _head(self, row: Row | None) -> Head | None:
        """A record's header, or None if it is damaged. Reading its values then raises."""
        with suppress(FormatError):
            return self.reader.head(row) if isinstance(row, Place) else None
        return None

    def _time(self, global_step: int) -> float:
        head = self._head(self._contents.last_places.get(global_step))
        return head.time if head else math.nan

    @cached_property
    def _latest_times(self) -> list[float]:
        latest = sorted(self._contents.last_places)[-_LATEST_STEPS:]
        return sorted(filter(math.isfinite, in_parallel(self._time, latest, self.store)))

    def _sample(self, one: str, other: str) -> tuple[NDArray[Any], NDArray[Any]]:
        first, second = (next(iter(self._contents.tensors[name].values())).get(VALUES, {}) for name in (one, other))
        places = next(((first[key], second[key]) for key in first if key in second), ())
        with suppress(FormatError):
            found = [self.reader.first_values(place) for place in places if isinstance(place, Place)]
            if found and all(values.dtype.kind == "f" for values in found):
                size = min(map(len, found))
                return found[0][:size], found[1][:size]
        return np.empty(0), np.empty(0)
