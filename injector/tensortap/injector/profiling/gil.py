"""Gets the GIL for a sample at the moment that it is due, whatever the script is doing.

A thread that asks for the GIL gets it when the holder next lets go, or by force after the switch interval. So a few
milliseconds of Python would be charged to the `torch.tensor` or the `read` that follows them. Where samples have had to
wait, the sampler therefore wakes early, shortens the interval, and sleeps again until the sample is due.
"""

from __future__ import annotations

import functools
import os
import resource
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from tensortap.injector.patches import patch
from tensortap.injector.profiling.clock import jitter

#: Waking takes less than this when the GIL is free.
_WAKING_SECONDS = 0.0005
#: So short that the asking thread does not go to sleep first, and then have to wait for a core.
_BRIEF_INTERVAL = 1e-6
_LONGEST_LEAD = 0.008
_LONGEST_RETRY = 0.004
#: How many samples are prepared for after one that had to wait.
_PREPARED = 32
_get_interval = sys.getswitchinterval
_set_interval = sys.setswitchinterval
#: The script's switch interval, while ours stands in for it.
_set_aside: list[float] = []


class Pacer:
    """`sleep` takes seconds, and gives True if sampling is to stop."""

    def __init__(self, sleep: Callable[[float], Any]) -> None:
        self._sleep = sleep
        self._to_prepare = 0

    def wait(self, seconds: float, count: int) -> bool:
        """Returns when the next sample is due. False if sampling is to stop."""
        due = time.monotonic() + seconds
        lead = min(_LONGEST_LEAD, 0.8 * seconds) if self._to_prepare else 0.0
        sleeps = _sleeps()
        if self._sleep(seconds - lead):
            return False
        left = due - time.monotonic()
        waited = lead - left
        self._to_prepare = _PREPARED if waited > _WAKING_SECONDS else max(self._to_prepare - 1, 0)
        # Each time that the holder lets go, the wait starts anew. Only a whole interval ends in force.
        is_forced = waited > _get_interval() * max(_sleeps() - sleeps - 2, 1)
        if left <= 0 and waited > _WAKING_SECONDS and not is_forced:
            left = _LONGEST_RETRY * (jitter(count) - 0.5)
        if left <= 0 or _set_aside:
            return True
        _set_aside.append(_get_interval())
        _set_interval(_BRIEF_INTERVAL)
        try:
            return not self._sleep(left)
        finally:
            _restore()


def hide_interval(undo: ExitStack) -> None:
    """The script gets and sets its own switch interval, also while ours stands in."""

    def setswitchinterval(interval: float, /) -> None:
        _set_interval(interval)
        _set_aside[:] = [interval for _ in _set_aside]

    def getswitchinterval() -> float:
        return max(*_set_aside, _get_interval(), 0.0)

    for ours in (setswitchinterval, getswitchinterval):
        patch(undo, sys, ours.__name__, functools.partial(functools.update_wrapper, ours))


def _sleeps() -> int:
    """How often this thread has gone to sleep, where the system tells. Asking does not let go of the GIL."""
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw if sys.platform == "linux" else 0


def _restore() -> None:
    """An interval that the script has set meanwhile stays. Python cuts one down to whole microseconds."""
    if _set_aside and _get_interval() <= _BRIEF_INTERVAL:
        _set_interval(_set_aside[0] + 1e-7)
    _set_aside.clear()


os.register_at_fork(after_in_child=_restore)
