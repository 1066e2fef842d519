"""Gets the GIL for a sample at a fair moment.

A thread that asks for the GIL gets it when the holder next lets go, or by force after the switch interval. So a few
milliseconds of Python would be charged to the `torch.tensor` or the `read` that follows them.
"""

from __future__ import annotations

import os
import sys
import time

from tensortap.injector.profiling.clock import jitter

#: Waking takes less than this when the GIL is free.
_WAKING_SECONDS = 0.0005
_BRIEF_INTERVAL = 0.0001
_LONGEST_RETRY = 0.004
#: The script's switch interval, while ours stands in for it.
_set_aside: list[float] = []


def retake_if_late(due: float, count: int) -> None:
    """If the thread that was due at that time had to wait for the GIL, lets it go, and soon takes it by force."""
    interval = sys.getswitchinterval()
    if _WAKING_SECONDS < time.monotonic() - due < interval and not _set_aside:
        _set_aside.append(interval)
        sys.setswitchinterval(_BRIEF_INTERVAL)
        time.sleep(_LONGEST_RETRY * (jitter(count) - 0.5))
        _restore()


def _restore() -> None:
    """An interval that the script has set meanwhile stays. Python cuts one down to whole microseconds."""
    if _set_aside and round(sys.getswitchinterval(), 6) == _BRIEF_INTERVAL:
        sys.setswitchinterval(_set_aside[0] + 1e-7)
    _set_aside.clear()


os.register_at_fork(after_in_child=_restore)
