"""The saved steps of a trial, and the translation between a mode's own step numbers and global ones."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensortap.core.errors import ConfigError, did_you_mean
from tensortap.core.format.segment import STEP_FIELDS
from tensortap.core.modes import ModeKeys
from tensortap.core.statistics import Floats

Ints = NDArray[np.int64]
StepRange = tuple[int | None, int | None]
_STEP_BITS = 48
_STEP_MASK = (1 << _STEP_BITS) - 1


class StepState(Enum):
    UNAVAILABLE = 0
    AVAILABLE = 1
    NOT_YET_AVAILABLE = 2


def as_mode(mode: ModeKeys | str) -> ModeKeys:
    """Converts a mode, a mode's name, or a mode of the real smdebug."""
    name = str(getattr(mode, "name", mode)).upper()
    if name not in ModeKeys.__members__:
        raise ConfigError(f"{mode!r} is not a mode.{did_you_mean(name, ModeKeys.__members__)} Use smdebug.modes.TRAIN.")
    return ModeKeys[name]


def pack(modes: Floats, steps: Floats) -> Ints:
    """A key: one integer for a mode and a step of it."""
    keys: Ints = modes.astype(np.int64) << _STEP_BITS | steps.astype(np.int64)
    return keys


def is_ascending(numbers: NDArray[Any]) -> bool:
    return bool((numbers[1:] > numbers[:-1]).all())


def key_of(mode: ModeKeys, step: int) -> int:
    return mode.value << _STEP_BITS | step


def modes_of(keys: Ints) -> Ints:
    return keys >> _STEP_BITS


def unpack(key: int) -> tuple[ModeKeys, int]:
    return ModeKeys(key >> _STEP_BITS), key & _STEP_MASK


class Timeline:
    """`tables` are the workers' step tables. Where they number a step differently, the first worker's number holds."""

    def __init__(self, tables: Sequence[Floats], within: StepRange | None = None) -> None:
        table = np.concatenate([np.empty((0, len(STEP_FIELDS))), *tables])
        start, end = within or (None, None)
        table = table[(table[:, 2] >= (start or 0)) & (table[:, 2] < (np.inf if end is None else end))]
        self.keys, rows = np.unique(pack(table[:, 0], table[:, 1]), return_index=True)
        self.globals = table[rows, 2].astype(np.int64)
        self.times = table[rows, 3]
        self.skipped = table[rows, 4] != 0
        by_arrival = np.argsort(rows)
        self.global_steps, first = np.unique(self.globals[by_arrival], return_index=True)
        self._keys_by_number = self.keys[by_arrival][first]
        self._last_selected: tuple[Ints, ModeKeys, tuple[Ints, NDArray[Any]]] | None = None

    def only(self, keys: Ints) -> Timeline:
        """The timeline of those of its steps that are among these keys."""
        table = np.column_stack([modes_of(self.keys), self.keys & _STEP_MASK, self.globals, self.times, self.skipped])
        return Timeline([table[np.isin(self.keys, keys)]])

    def modes(self) -> list[ModeKeys]:
        return [ModeKeys(value) for value in np.unique(modes_of(self.keys)).tolist()]

    def count(self, mode: ModeKeys) -> int:
        """The number of saved steps."""
        if mode is ModeKeys.GLOBAL:
            return len(self.global_steps)
        start, stop = np.searchsorted(self.keys, [key_of(mode, 0), key_of(mode, _STEP_MASK)])
        return int(stop - start)

    def key(self, step: int, mode: ModeKeys) -> int | None:
        """The key of a step, or None if the step was not saved."""
        known, wanted = (self.global_steps, step) if mode is ModeKeys.GLOBAL else (self.keys, key_of(mode, step))
        at = int(np.searchsorted(known, wanted))
        if step < 0 or at == len(known) or known[at] != wanted:
            return None
        return int(self._keys_by_number[at]) if mode is ModeKeys.GLOBAL else wanted

    def global_step(self, key: int) -> int:
        return int(self.globals[np.searchsorted(self.keys, key)])

    def select(self, keys: Ints, mode: ModeKeys) -> tuple[Ints, NDArray[Any]]:
        """The distinct steps, in a mode's numbering and in order, among these keys; and where each first occurs."""
        last = self._last_selected  # one tensor after another has the same keys
        if last is None or last[1] is not mode or not np.array_equal(last[0], keys):
            last = self._last_selected = keys, mode, self._select(keys, mode)
        steps, rows = last[2]
        return steps.copy(), rows.copy()

    def _select(self, keys: Ints, mode: ModeKeys) -> tuple[Ints, NDArray[Any]]:
        if not len(self.keys):
            return keys[:0], keys[:0]
        at = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
        saved = self.keys[at] == keys
        rows = np.flatnonzero(saved if mode is ModeKeys.GLOBAL else saved & (modes_of(keys) == mode.value))
        numbers = self.globals[at[rows]] if mode is ModeKeys.GLOBAL else keys[rows] & _STEP_MASK
        steps, first = np.unique(numbers, return_index=True)
        return steps, rows[first]
