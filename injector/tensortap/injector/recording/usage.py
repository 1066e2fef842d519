"""Measures what the training process uses, and what recording costs it. It runs in the writer's thread."""

from __future__ import annotations

import math
import time
from collections import deque
from dataclasses import dataclass

from tensortap.core import machine
from tensortap.core.format.segment import Column
from tensortap.core.format.usage import MACHINE, USAGE
from tensortap.core.modes import ModeKeys
from tensortap.injector.recording.gpu import Gpu

#: A record of one of the columns of usage.
Row = tuple[Column, list[float]]
#: The writer's thread wakes at about the interval, and would miss every other sample by a hair.
_EARLY = 0.8
#: Records lie this share of the run so far apart, so that their number grows with its logarithm: 3,000 in a year.
_SPACING = 1 / 200


@dataclass
class Overhead:
    """The seconds that recording has cost: the training thread's reading and waiting, and the compactor's CPU time."""

    reading: float = 0.0
    waiting: float = 0.0
    merging: float = 0.0


class UsageMeter:
    """Samples the process's memory and time, and the machine's load, every `interval` seconds. It adds to `rows`."""

    def __init__(self, overhead: Overhead, rows: deque[Row], interval: float) -> None:
        self.interval = interval
        self._rows = rows
        self._overhead = overhead
        self._gpu = Gpu()
        self._gpu_busy: list[float] = []
        self._began = 0.0
        self._own_before = 0.0
        self._sampled = self._recorded = -math.inf
        self._memory = self._gpu_memory = math.nan

    def start(self) -> None:
        self._began = time.monotonic()
        self._own_before = time.thread_time()

    def sample(self, mode: ModeKeys, steps_taken: int, is_last: bool = False) -> None:
        """Takes a sample. Call it often: a record holds the peak memory of the samples since the previous record."""
        now = time.monotonic()
        if now - self._sampled < _EARLY * self.interval and not is_last:
            return
        status = machine.read("/proc/self/status")
        memory, peak = (1024 * machine.field(status, name) for name in ("VmRSS", "VmHWM"))
        gpu_memory, capacity, gpu_busy = self._gpu.read()
        self._gpu_busy.append(gpu_busy)
        # With NaN as its first argument, `max` gives NaN; with NaN as its second, the first.
        self._sampled = now
        self._memory = max(memory, self._memory)
        self._gpu_memory = max(gpu_memory, self._gpu_memory)
        if is_last or now - self._recorded >= _SPACING * (now - self._began):
            own = self._overhead
            used = [time.time(), time.process_time(), self._memory, peak, self._gpu_memory, capacity]
            writing = time.thread_time() - self._own_before + own.merging
            self._rows.append((USAGE, [mode.value, steps_taken, *used, own.reading, own.waiting, writing]))
            gpu_busy = sum(self._gpu_busy) / len(self._gpu_busy)
            load = [time.time(), *machine.cpu_seconds(), gpu_busy, machine.starved_seconds()]
            self._rows.append((MACHINE, [mode.value, steps_taken, *load]))
            self._gpu_busy = []
            self._recorded = now
            self._memory = math.nan
            self._gpu_memory = math.nan
