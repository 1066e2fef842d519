"""The two ways to read a trial: just what its config asked for, or that together with the health record.

They differ only where the health record was kept beside a config's collections. `core/hidden.py` names its columns.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from tensortap.core.format.events.incidents import NON_FINITE
from tensortap.core.format.segment import Column, Listed
from tensortap.core.format.usage import USAGE
from tensortap.core.hidden import HEALTH_PREFIX, REQUESTED_STEPS, is_hidden
from tensortap.core.modes import ModeKeys
from tensortap.core.statistics import Fields
from tensortap.trials.gaps import Gap
from tensortap.trials.reader.collection import SavedCollection
from tensortap.trials.reader.index import Index
from tensortap.trials.reader.records import Stored, has_values
from tensortap.trials.reader.snapshot import Snapshot, Wanted
from tensortap.trials.reader.timeline import Timeline
from tensortap.trials.reader.view import View

Result = TypeVar("Result")


class Scope(View):
    """A part of a stored view, which supplies whatever is not overridden."""

    def __init__(self, stored: View) -> None:
        self.stored = stored

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stored, name)

    @cached_property
    def catalogue(self) -> dict[str, Listed]:
        return {name: listed for name, listed in self.stored.catalogue.items() if not is_hidden(name)}

    @cached_property
    def timeline(self) -> Timeline:
        return self.stored.timeline

    @cached_property
    def rank_evaluations(self) -> dict[str, Timeline]:
        """The EVAL steps of the workers that train together with the first, as each of them numbers its steps."""
        tables = {
            worker.name: worker.contents.steps
            for worker in self.loaded
            if worker.listing.stream.size == self.loaded[0].listing.stream.size > 1
        }
        return {name: Timeline([table[table[:, 0] == ModeKeys.EVAL.value]]) for name, table in tables.items()}

    def gaps(self) -> list[Gap]:
        return self.stored.gaps()

    def collections(self) -> dict[str, SavedCollection]:
        return self.stored.collections()

    def usage(self, worker: str, column: Column = USAGE) -> Fields:
        return self.stored.usage(worker, column)

    def own_records(self, name: str, worker: str, wanted: Wanted) -> list[Stored]:
        return self.stored.own_records(name, worker, wanted)

    def records(self, name: str, worker: str, wanted: Wanted) -> list[Stored]:
        return self.stored.records(name, worker, wanted)


class Requested(Scope):
    """The tensors, steps and workers that the config asked for."""

    @cached_property
    def timeline(self) -> Timeline:
        if not self._has_hidden_record:
            return self.stored.timeline
        marks = [
            records.keys
            for worker in self.holders(REQUESTED_STEPS)
            for records in self.records(REQUESTED_STEPS, worker, has_values)
        ]
        return self.stored.timeline.only(np.concatenate([np.empty(0, np.int64), *marks]))

    @cached_property
    def worker_names(self) -> list[str]:  # type: ignore[override]
        names = self.stored.worker_names
        if not self._has_hidden_record:
            return names
        with_nan = [event["worker"] for event in self.events("incident") if event.get("kind", NON_FINITE) == NON_FINITE]
        savers = {*names[:1], *self.holders(REQUESTED_STEPS), *with_nan}
        return [name for name in names if name in savers]

    @cached_property
    def _has_hidden_record(self) -> bool:
        return any(name.startswith(HEALTH_PREFIX) for name in self.stored.catalogue)


class WithHealthRecord(Scope):
    """Each tensor has the health record's columns besides its own."""

    @cached_property
    def catalogue(self) -> dict[str, Listed]:
        merged: dict[str, Listed] = {}
        for stored_name, listed in self.stored.catalogue.items():
            name = stored_name.removeprefix(HEALTH_PREFIX)
            if is_hidden(name):
                continue
            known = merged.get(name, Listed(listed.info))
            merged[name] = Listed(
                dataclasses.replace(listed.info if listed.info.objective else known.info, name=name),
                known.collections + listed.collections,
                tuple(dict.fromkeys(known.statistics + listed.statistics)),
            )
        return merged

    def columns(self, name: str) -> list[Column]:
        return self.stored.columns(name) + self.stored.columns(HEALTH_PREFIX + name)

    def holders(self, name: str) -> list[str]:
        holders = {*self.stored.holders(name), *self.stored.holders(HEALTH_PREFIX + name)}
        return [worker for worker in self.worker_names if worker in holders]

    def own_records(self, name: str, worker: str, wanted: Wanted) -> list[Stored]:
        return [
            one for stored in (name, HEALTH_PREFIX + name) for one in self.stored.own_records(stored, worker, wanted)
        ]

    def records(self, name: str, worker: str, wanted: Wanted) -> list[Stored]:
        return [one for stored in (name, HEALTH_PREFIX + name) for one in self.stored.records(stored, worker, wanted)]


class ScopedIndex(Index):
    """An index whose readers see one scope. It shares all of its state with the index that it is made from."""

    __slots__ = ("_latest", "_whole", "scope")

    def __init__(self, index: Index, scope: type[Scope]) -> None:
        self.__dict__ = index.__dict__
        self.scope = scope
        self._latest: Scope | None = None
        self._whole: ScopedIndex | None = None

    def with_health_record(self) -> ScopedIndex:
        if self.scope is WithHealthRecord:
            return self
        self._whole = self._whole or ScopedIndex(self, WithHealthRecord)
        return self._whole

    def read(self, work: Callable[[Snapshot], Result]) -> Result:
        return super().read(lambda view: work(self._scoped(view)))

    def _scoped(self, view: Snapshot) -> Snapshot:
        if not isinstance(view, View):  # smdebug's trials hide nothing
            return view
        if self._latest is None or self._latest.stored is not view:
            self._latest = self.scope(view)
        return self._latest
