"""Times the phases of a step: on the host at every step, and on a device with events that nothing waits for."""

from __future__ import annotations

import math
import threading
from collections import deque
from itertools import pairwise
from time import perf_counter

from tensortap.core.format.usage import TIMED_PHASES
from tensortap.injector.profiling.framework import DeviceEvent, Framework

SCRIPT, DATA, FORWARD, BACKWARD, COMMUNICATION, UPDATE, EVALUATION = range(len(TIMED_PHASES))
#: Steps that are shorter than this are not all timed on the device, since an event costs some microseconds.
_DEVICE_PERIOD = 0.05
_MOST_MARKS = 256
_MOST_WAITING = 8
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2

Marks = list[tuple[int, DeviceEvent]]


def jitter(count: int) -> float:
    """A factor from 0.5 to 1.5 that follows no period, and draws from no random generator."""
    return 0.5 + count * _GOLDEN_RATIO % 1


class Clock:
    """Only the training `thread` switches phases.

    Attributes:
        seconds: By phase, up to `since`.
        device_seconds: The same by the device's clock, in the `device_steps` that were timed there.
    """

    __slots__ = (
        "_due",
        "_framework",
        "_marks",
        "_waiting",
        "device_seconds",
        "device_steps",
        "phase",
        "seconds",
        "since",
        "thread",
    )

    def __init__(self) -> None:
        self.thread = threading.main_thread().ident
        self.phase = SCRIPT
        self._framework = Framework()
        self.restart()

    def restart(self) -> None:
        self.since = perf_counter()
        self.seconds = [0.0] * len(TIMED_PHASES)
        self.device_seconds = [0.0] * len(TIMED_PHASES)
        self.device_steps = 0
        self._marks: Marks | None = None
        self._waiting: deque[Marks] = deque()
        self._due = 0.0

    def switch(self, phase: int) -> int:
        """Begins a phase, and returns the one that ends."""
        now = perf_counter()
        ended = self.phase
        self.seconds[ended] += now - self.since
        self.since = now
        self.phase = phase
        if self._marks is not None:
            self._mark(self._marks)
        return ended

    def time_device(self, framework: Framework) -> None:
        """Call it at the end of each step, after a switch. It adds up the steps that the device has finished."""
        if self._marks is not None:
            self._waiting.append(self._marks)
            self._marks = None
        while self._waiting and all(event.query() for _, event in reversed(self._waiting[0])):
            for (phase, start), (_, end) in pairwise(self._waiting.popleft()):
                self.device_seconds[phase] += start.elapsed_time(end) / 1000
            self.device_steps += 1
        if self.since >= self._due and len(self._waiting) < _MOST_WAITING:
            self._due = self.since + _DEVICE_PERIOD * jitter(self.device_steps)
            self._framework = framework
            self._marks = []
            self._mark(self._marks)

    def _mark(self, marks: Marks) -> None:
        """A step with an evaluation or very many calls is not timed on the device."""
        is_wanted = self.phase != EVALUATION and len(marks) < _MOST_MARKS
        if is_wanted and (event := self._framework.device_event()) is not None:
            marks.append((self.phase, event))
        else:
            self._marks = None
