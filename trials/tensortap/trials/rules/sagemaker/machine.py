"""SageMaker's profiler rules on the use of the CPU, the disk and the GPU."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from tensortap.trials.profile.load import Load, loads_of
from tensortap.trials.rules.charts import RunChart
from tensortap.trials.rules.finding import Finding
from tensortap.trials.rules.rule import CannotRun, Need
from tensortap.trials.rules.sagemaker.base import BuiltIn
from tensortap.trials.rules.sagemaker.parameters import Count, Percent, Size
from tensortap.trials.rules.sagemaker.run import RuleData

_BUCKETS = np.linspace(0, 100, 11)


@dataclass(eq=False)
class ProfilerBuiltIn(BuiltIn):
    """It reads the profile, and needs no tensor. `scan_interval_us` changes nothing: a rule sees all new records."""

    charts = (RunChart.STEP_TIME,)
    scan_interval_us: Count = field(default=60_000_000, kw_only=True)

    def data(self) -> Iterable[Need]:
        return ()


def _interval(run: RuleData) -> float:
    return float(run.trial.metadata.get("options", {}).get("monitor_milliseconds", 500)) / 1000


def _on_gpus(run: RuleData, patience: int) -> list[Load]:
    """Empty while a running job has had fewer measurements than `patience`."""
    loads = loads_of(run.trial)
    if run.is_live and not any(load.seconds.sum() >= patience * _interval(run) for load in loads):
        return []
    if not (loads := [load for load in loads if np.isfinite(load.gpu).any()]):
        raise CannotRun("The job used no NVIDIA GPU whose driver tells its load, or was too short to measure.")
    return loads


@dataclass(eq=False)
class BatchSize(ProfilerBuiltIn):
    cpu_threshold_p95: Percent = 70
    gpu_threshold_p95: Percent = 70
    gpu_memory_threshold_p95: Percent = 70
    patience: Count = 1000
    window: Count = 500

    def faults(self, run: RuleData) -> Iterator[Finding]:
        limits = self.cpu_threshold_p95, self.gpu_threshold_p95, self.gpu_memory_threshold_p95
        for load in _on_gpus(run, self.patience):
            seconds = self.window * _interval(run)
            highs = [load.percentile(values, 95, seconds) for values in (load.cpu, load.gpu, load.gpu_memory)]
            if all(high < limit for high, limit in zip(highs, limits, strict=True)):
                yield Finding(
                    f"{load.worker} leaves its machine idle: the 95th percentiles of the use of the CPU, the GPU and "
                    f"its memory are {highs[0]:.0f}%, {highs[1]:.0f}% and {highs[2]:.0f}%.",
                    "Use a larger batch, or a smaller machine.",
                    where=load.worker,
                )


@dataclass(eq=False)
class CPUBottleneck(ProfilerBuiltIn):
    threshold: Percent = 50
    gpu_threshold: Percent = 10
    cpu_threshold: Percent = 90
    patience: Count = 1000

    def faults(self, run: RuleData) -> Iterator[Finding]:
        for load in _on_gpus(run, self.patience):
            share = load.percent_of_time((load.cpu > self.cpu_threshold) & (load.gpu < self.gpu_threshold))
            if share > self.threshold:
                yield Finding(
                    f"For {share:.0f}% of the time, the CPU of {load.worker} is busy while its GPU is idle.",
                    "`tensortap profile` names the functions. Move that work to the GPU, or do it once before the job.",
                    where=load.worker,
                )


@dataclass(eq=False)
class IOBottleneck(ProfilerBuiltIn):
    threshold: Percent = 50
    gpu_threshold: Percent = 10
    io_threshold: Percent = 50
    patience: Count = 1000

    def faults(self, run: RuleData) -> Iterator[Finding]:
        for load in _on_gpus(run, self.patience):
            share = load.percent_of_time((load.io_wait > self.io_threshold) & (load.gpu < self.gpu_threshold))
            if share > self.threshold:
                yield Finding(
                    f"For {share:.0f}% of the time, {load.worker} waits for its disk while its GPU is idle.",
                    "Read fewer and larger files, or copy the data to a faster disk.",
                    where=load.worker,
                )


@dataclass(eq=False)
class GPUMemoryIncrease(ProfilerBuiltIn):
    charts = (RunChart.MEMORY,)
    increase: Percent = 5
    patience: Count = 1000
    window: Count = 10

    def faults(self, run: RuleData) -> Iterator[Finding]:
        for load in _on_gpus(run, self.patience):
            used = load.gpu_memory[load.steps > 1]  # the first step takes what it needs
            if len(used) < 2 * self.window:
                continue
            means = np.convolve(used, np.ones(self.window) / self.window, "valid")
            for row in np.flatnonzero(means[self.window :] - means[: -self.window] > self.increase)[:1]:
                yield Finding(
                    f"The GPU memory of {load.worker} rose from {means[row]:.0f}% to {means[row + self.window]:.0f}%.",
                    "Look for larger batches, or for tensors that are kept from step to step.",
                    int(load.steps[load.steps > 1][row + self.window]),
                    load.worker,
                )


@dataclass(eq=False)
class LoadBalancing(ProfilerBuiltIn):
    threshold: Size = 0.5
    patience: Count = 1000

    def faults(self, run: RuleData) -> Iterator[Finding]:
        loads = sorted(_on_gpus(run, self.patience), key=lambda load: load.percentile(load.gpu, 50))
        for idle, busy in itertools.islice(zip(loads, reversed(loads), strict=True), len(loads) // 2):
            one, other = (np.histogram(load.gpu, _BUCKETS, weights=load.seconds)[0] for load in (idle, busy))
            if (distance := np.abs(one / one.sum() - other / other.sum()).sum() / 2) > self.threshold:
                yield Finding(
                    f"The GPUs are not equally busy: the median use is {idle.percentile(idle.gpu, 50):.0f}% on "
                    f"{idle.worker} and {busy.percentile(busy.gpu, 50):.0f}% on {busy.worker}, and their histograms "
                    f"are {distance:.2f} apart.",
                    "Give every rank the same work. `tensortap profile` shows each one's.",
                    where=idle.worker,
                )


@dataclass(eq=False)
class LowGPUUtilization(ProfilerBuiltIn):
    threshold_p95: Percent = 70
    threshold_p5: Percent = 10
    window: Count = 500
    patience: Count = 1000

    def faults(self, run: RuleData) -> Iterator[Finding]:
        for load in _on_gpus(run, self.patience):
            low, high = (load.percentile(load.gpu, percent, self.window * _interval(run)) for percent in (5, 95))
            if high < self.threshold_p95 or low < self.threshold_p5:
                how = "little used" if high < self.threshold_p95 else "idle now and then"
                yield Finding(
                    f"The GPU of {load.worker} is {how}: the 5th and 95th percentiles are {low:.0f}% and {high:.0f}%.",
                    "`tensortap profile` shows what it waits for.",
                    where=load.worker,
                )


@dataclass(eq=False)
class OverallSystemUsage(ProfilerBuiltIn):
    def faults(self, run: RuleData) -> Iterator[Finding]:
        loads = [load for load in loads_of(run.trial) if load.seconds[np.isfinite(load.cpu)].sum() >= _interval(run)]
        if not loads and not run.is_live:
            raise CannotRun("The trial has no measure of the machine's load: the job was too short.")
        for load in loads:
            measures = {"CPU": load.cpu, "I/O wait": load.io_wait, "GPU": load.gpu, "GPU memory": load.gpu_memory}
            texts = [
                f"{name} {load.percentile(values, 50):.0f}% and {load.percentile(values, 95):.0f}%"
                for name, values in measures.items()
                if np.isfinite(values).any()
            ]
            yield Finding(f"The median and the 95th percentile on {load.worker}: {', '.join(texts)}.", severity="note")
