"""How busy a worker's machine and GPU were."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tensortap.core.format.usage import MACHINE
from tensortap.core.statistics import Floats
from tensortap.trials.analysis.stored import usage_of
from tensortap.trials.reader.trial import TrialReader

_OF_THE_CPU = ("cpu_busy", "io_wait")


@dataclass(frozen=True)
class Load:
    """Percentages, each the mean of a span of `seconds`. Later spans are longer. What is not known is NaN."""

    worker: str
    steps: Floats
    seconds: Floats
    cpu: Floats
    io_wait: Floats
    gpu: Floats
    gpu_memory: Floats

    def percentile(self, values: Floats, percent: float, last_seconds: float = np.inf) -> float:
        """By time, over the latest spans."""
        is_wanted = np.isfinite(values) & (np.cumsum(self.seconds[::-1])[::-1] - self.seconds < last_seconds)
        if not is_wanted.any():
            return np.nan
        order = np.argsort(values[is_wanted])
        reached = np.cumsum(self.seconds[is_wanted][order])
        return float(values[is_wanted][order][np.searchsorted(reached, percent / 100 * reached[-1])])

    def percent_of_time(self, holds: NDArray[np.bool_]) -> float:
        return float(100 * np.average(holds, weights=self.seconds))


def loads_of(trial: TrialReader) -> list[Load]:
    """Of the workers that were measured twice or more."""
    loads = []
    for worker in trial.workers():
        machine = usage_of(trial, worker, MACHINE)
        usage = usage_of(trial, worker)
        if machine and machine["time"][-1] > machine["time"][0]:
            with np.errstate(all="ignore"):
                cpu, io_wait = (100 * np.diff(machine[one]) / np.diff(machine["cpu_total"]) for one in _OF_THE_CPU)
                memory = np.interp(machine["time"], usage["time"], 100 * usage["gpu_memory"] / usage["gpu_capacity"])
            seconds = np.diff(machine["time"]).clip(0)
            loads.append(
                Load(worker, machine["step"][1:], seconds, cpu, io_wait, 100 * machine["gpu_busy"][1:], memory[1:])
            )
    return loads
