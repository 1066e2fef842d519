"""Notices that a worker has made no progress for far longer than usual, and describes it. A rule judges if it hangs."""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from tensortap.core import machine
from tensortap.core.format.events.profile import StallEndEvent, StallEvent
from tensortap.core.stacks import Frame, Summary
from tensortap.injector.profiling.loaders import Loaders

#: A stall lasts at least this many usual steps.
_STEPS = 10
#: Before the first step there is no rhythm to go by, so the patience is this many times as long.
_AT_THE_START = 2
_BUSY_CORES = 0.1


class _Work(NamedTuple):
    """Running totals."""

    time: float
    cpu: float
    bytes_moved: float
    wakeups: float


class Stalls:
    """`check` is called with each sample. A stall is described by the last half of the patience."""

    def __init__(self, least_seconds: float, loaders: Loaders) -> None:
        self._least = least_seconds
        self._loaders = loaders
        self._progress: object = None
        self._since = time.time()
        self._began = time.monotonic()
        self._work: _Work | None = None
        self._places: set[tuple[Frame, ...]] = set()
        self._reported: tuple[object, float] | None = None
        #: The seconds of a usual step.
        self.usual = math.nan

    @property
    def is_stalled(self) -> bool:
        return self._reported is not None

    def end(self, progress: object) -> StallEndEvent | None:
        """`progress` is anything that changes when the worker gets on. Gives an event if that ends a reported stall."""
        if progress == self._progress:
            return None
        now = time.monotonic()
        ended = StallEndEvent(since=self._since, seconds=now - self._began) if self._reported else None
        self._progress = progress
        self._since = time.time()
        self._began = now
        self._work = self._reported = None
        return ended

    def check(self, thread: int | None, phase: str, stack: Summary, more: Callable[[], Any]) -> StallEvent | None:
        """An event when a stall is new, has changed, or has lasted twice as long. `more` gives further members."""
        patience = self._least * _AT_THE_START if math.isnan(self.usual) else max(self._least, _STEPS * self.usual)
        seconds = time.monotonic() - self._began
        if seconds < patience / 2:
            return None
        if self._work is None:
            self._work = self._measure(thread)
            self._places = set()
        self._places.add(stack.frames[:1])
        if time.monotonic() - self._work.time < patience / 2:
            return None
        before = self._work
        self._work = self._measure(thread)
        elapsed, cpu, bytes_moved, wakeups = (now - then for now, then in zip(self._work, before, strict=True))
        places = len(self._places)
        self._places = set()
        state = stack.frames[:1] if places == 1 else (), stack.activities, cpu / elapsed > _BUSY_CORES, wakeups != 0
        if self._reported and self._reported[0] == state and seconds < 2 * self._reported[1]:
            return None
        self._reported = state, seconds
        work = {"cpu": cpu / elapsed, "bytes_moved": bytes_moved / elapsed, "wakes": wakeups != 0}
        return self._event(seconds, phase, stack, places=places, **work, **more())

    def after_held_gil(self, phase: str, stack: Summary) -> StallEvent:
        """The event of a stall during which no sample could be taken."""
        self._reported = None, time.monotonic() - self._began
        return self._event(self._reported[1], phase, stack, holds_gil=True)

    def _event(self, seconds: float, phase: str, stack: Summary, **more: Any) -> StallEvent:
        return StallEvent(
            since=self._since,
            seconds=seconds,
            usual=self.usual,
            phase=phase,
            frames=stack.frames,
            inside=stack.inside,
            activities=sorted(stack.activities),
            collective=stack.collective,
            **more,
        )

    def _measure(self, thread: int | None) -> _Work:
        """The training thread wakes now and then just to check on its loaders, so those at work count in its place."""
        threads = [(pid, pid) for pid, loader in self._loaders.by_pid.items() if loader.stack]
        own = [(os.getpid(), one.native_id or 0) for one in threading.enumerate() if one.ident == thread]
        wakeups = sum(machine.wakeups(*one) for one in threads or own)
        return _Work(time.monotonic(), *machine.work_of_family(), wakeups)
