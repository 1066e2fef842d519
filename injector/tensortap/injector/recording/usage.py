"""Measures what the training process uses, and what recording costs it. It runs in the writer's thread."""

from __future__ import annotations

import math
import re
import time
from array import array
from dataclasses import dataclass

from tensortap.core.modes import ModeKeys
from tensortap.injector.recording.gpu import GpuMemory

_LOOK_SECONDS = 0.4
#: Records lie this share of the run so far apart, so that their number grows with its logarithm: 3,000 in a year.
_SPACING = 1 / 200


@dataclass
class Overhead:
    """Seconds so far. The first two are the training thread's, and `merging` is the CPU time of the compactor's."""

    reading: float = 0.0
    waiting: float = 0.0
    merging: float = 0.0


class UsageMeter:
    """`records` are those of the usage column that have yet to be written."""

    def __init__(self, overhead: Overhead) -> None:
        self.records = array("d")
        self._overhead, self._gpu = overhead, GpuMemory()
        self._began, self._own_before = 0.0, 0.0
        self._looked = self._recorded = -math.inf
        self._memory = self._gpu_memory = math.nan

    def start(self) -> None:
        self._began, self._own_before = time.monotonic(), time.thread_time()

    def look(self, mode: ModeKeys, steps_taken: int, is_last: bool = False) -> None:
        """Call it often. A record has the most memory that any look since the record before it saw."""
        now = time.monotonic()
        if now - self._looked < _LOOK_SECONDS and not is_last:
            return
        (memory, peak), (gpu_memory, capacity) = _resident_bytes(), self._gpu.read()
        # With NaN as its first argument, `max` gives NaN; with NaN as its second, the first.
        self._looked, self._memory, self._gpu_memory = now, max(memory, self._memory), max(gpu_memory, self._gpu_memory)
        if is_last or now - self._recorded >= _SPACING * (now - self._began):
            own = self._overhead
            used = [time.time(), time.process_time(), self._memory, peak, self._gpu_memory, capacity]
            writing = time.thread_time() - self._own_before + own.merging
            self.records.fromlist([mode.value, steps_taken, *used, own.reading, own.waiting, writing])
            self._recorded, self._memory, self._gpu_memory = now, math.nan, math.nan


def _resident_bytes() -> tuple[float, float]:
    """Now, and at most so far. Only Linux tells."""
    try:
        with open("/proc/self/status", "rb", buffering=0) as file:
            status = file.read(4096)
    except OSError:
        status = b""
    now, most = (re.search(name + rb":\s*(\d+) kB", status) for name in (b"VmRSS", b"VmHWM"))
    return 1024 * float(now[1]) if now else math.nan, 1024 * float(most[1]) if most else math.nan
