"""Which tensors are saved at which steps, and in what form.

A set of collections is an int with one bit for each, so that asking whether a tensor is due is a single `&`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache

from tensortap.core.config import Collection, Schedule
from tensortap.core.config.values import AUTO
from tensortap.core.format.segment import Column, Listed, Shard
from tensortap.core.format.tensors import LOCATION_FIELDS
from tensortap.core.kinds import Kind, TensorInfo
from tensortap.core.modes import ModeKeys
from tensortap.core.statistics import HISTOGRAM, fields_of, groups_for

#: The bit of tensors that are saved whatever the config says.
ALWAYS = 1


@dataclass(frozen=True)
class Form:
    """The groups of statistics to compute, whether to keep the values, and whether to measure the update."""

    groups: tuple[str, ...] = ()
    full: bool = False
    update: bool = False


@dataclass(frozen=True, eq=False, slots=True)
class Target:
    """A column that readings go to. It is hashed by identity, which is fast; `Slot` makes one for each column."""

    column: Column
    slot: Slot
    collections: int


class Slot:
    """A tensor's place in the trial."""

    __slots__ = ("collections", "listed", "targets")

    def __init__(self, listed: Listed, collections: int) -> None:
        self.listed, self.collections = listed, collections
        self.targets: dict[tuple[object, ...], Target] = {}

    @property
    def info(self) -> TensorInfo:
        return self.listed.info

    def target(self, dtype: str, ndim: int, groups: tuple[str, ...], full: bool, shard: Shard | None) -> Target:
        key = (dtype, ndim, groups, full, shard)
        target = self.targets.get(key)
        if target is None:
            column = Column(self.info.name, dtype, ndim, fields_of(groups) + (LOCATION_FIELDS if full else ()), shard)
            target = self.targets[key] = Target(column, self, self.collections)
        return target


class Selection:
    def __init__(self, collections: Sequence[Collection], for_tensorboard: bool = False) -> None:
        self._for_tensorboard = for_tensorboard
        self._collections = [(2 << number, collection) for number, collection in enumerate(collections)]
        self._schedules: dict[ModeKeys, dict[Schedule, int]] = {mode: {} for mode in ModeKeys}
        for mode, sharing in self._schedules.items():
            for bit, collection in self._collections:
                sharing[collection.schedules[mode]] = sharing.get(collection.schedules[mode], 0) | bit
        self._followers = sum(bit for bit, collection in self._collections if collection.follows)
        #: The collections that are on the automatic schedule.
        self.automatic = sum(
            bit for bit, c in self._collections if any(s.interval == AUTO for s in c.schedules.values())
        )
        self._slots: dict[str, Slot] = {}
        #: What a set of collections ask for between them.
        self.form = cache(self._form)

    def slot(self, info: TensorInfo) -> Slot:
        """The first description of a name stands, except that a loss may turn out to be an objective."""
        slot = self._slots.get(info.name)
        if slot is None:
            if info.kind is Kind.INCIDENT:
                slot = Slot(Listed(info), ALWAYS)
            else:
                holders = [(bit, collection) for bit, collection in self._collections if collection.holds(info)]
                names = dict.fromkeys(collection.name for _, collection in holders)
                asked = dict.fromkeys(name for _, collection in holders for name in collection.statistics)
                slot = Slot(Listed(info, tuple(names), tuple(asked)), sum(bit for bit, _ in holders))
            self._slots[info.name] = slot
        elif info.objective:
            slot.listed = dataclasses.replace(slot.listed, info=info)
        return slot

    def due(self, mode: ModeKeys, step: int, sampled: bool) -> int:
        due = 0
        for schedule, bit in self._schedules[mode].items():
            if schedule.includes(step, sampled):
                due |= bit
        return due and due | self._followers

    def that_may_hold(self, kinds: Iterable[Kind]) -> int:
        kinds = tuple(kinds)
        return sum(bit for bit, collection in self._collections if any(map(collection.may_hold, kinds)))

    def that_ask_for(self, group: str) -> int:
        return sum(bit for bit, collection in self._collections if group in groups_for(collection.statistics))

    def _form(self, collections: int) -> Form:
        if collections == ALWAYS:
            return Form(full=True)
        asking = [collection for bit, collection in self._collections if bit & collections]
        statistics = [name for collection in asking for name in collection.statistics]
        if self._for_tensorboard:
            statistics += [HISTOGRAM if collection.drawn else "mean" for collection in asking]
        groups = groups_for(statistics)
        return Form(
            tuple(group for group in groups if group != "update"),
            any(collection.full for collection in asking),
            "update" in groups,
        )

    def names(self, collections: int) -> set[str]:
        return {collection.name for bit, collection in self._collections if bit & collections}
