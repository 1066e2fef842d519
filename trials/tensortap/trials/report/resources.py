"""Step time, CPU, memory, and what recording cost."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from tensortap.core.statistics import Fields, Floats
from tensortap.trials.analysis.stored import usage_of
from tensortap.trials.analysis.tensor_series import Series
from tensortap.trials.analysis.timing import step_seconds
from tensortap.trials.report.charts import Chart, Line, line, line_with_trend
from tensortap.trials.report.run import Run
from tensortap.trials.words import duration, percent, size_text

_MB = 1e6
#: The kernel counts CPU time in ticks, so a share of less time than this is noise.
_SHORTEST_SECONDS = 0.05


class Resources:
    """The time, CPU and memory that a run used.

    Attributes:
        step_times: In milliseconds, at the later of each two saved steps.
        usage: By worker, of those that are drawn and that recorded it.
    """

    def __init__(self, run: Run) -> None:
        self.run = run
        self.step_times = Series()
        self.usage = dict[str, Fields]()
        with run.surviving("The times of steps"):
            steps, seconds = step_seconds(run.trial, run.mode)
            self.step_times = Series(steps, 1000 * seconds)
        for worker in run.workers:
            with run.surviving(f"The CPU and memory of {worker}"):
                if found := usage_of(run.trial, worker):
                    self.usage[worker] = found

    def lines(self, measure: Callable[[Fields], Floats]) -> list[Line]:
        lines = []
        for worker, usage in self.usage.items():
            with np.errstate(all="ignore"):
                series = Series(usage["step"].astype(np.int64), measure(usage))
            series = series.where(np.isfinite(series.values) & (series.steps >= np.maximum.accumulate(series.steps)))
            lines += line(self.run, worker if len(self.usage) > 1 else "", series, buckets=150)
        return lines

    def summary(self) -> dict[str, str]:
        """A few figures, as text."""
        found = {}
        if self.step_times:
            found["Step time, median"] = duration(float(np.median(self.step_times.values)) / 1000)
        if peaks := [peak for usage in self.usage.values() if (peak := usage["peak_memory"][-1]) > 0]:
            found["Peak memory"] = size_text(max(peaks))
        if overhead := self.overhead():
            found["Overhead, at least"] = percent((overhead["reading"] + overhead["waiting"]) / overhead["time"])
        return found

    def overhead(self) -> dict[str, float]:
        """The seconds of the first worker, from its first step to its last. Empty if that is too short to tell."""
        usage = next(iter(self.usage.values()), {})
        found = {
            name: float(usage[name][-1] - usage[name][0]) for name in ("time", "reading", "waiting", "writing") if usage
        }
        return found if found and np.isfinite(list(found.values())).all() and found["time"] >= _SHORTEST_SECONDS else {}


def resource_charts(measured: Sequence[Resources]) -> list[Chart]:
    """The charts of time, CPU and memory. A chart with no lines is false."""

    def chart(title: str, note: str, measure: Callable[[Fields], Floats]) -> Chart:
        lines = [found for one in measured for found in one.lines(measure)]
        return Chart(title, lines, (), "linear", note, True, span=[step for one in measured for step in one.run.span])

    times = [found for one in measured for found in line_with_trend(one.run, "", one.step_times)]
    gpu = chart("GPU memory, MB", "In use on the fullest GPU, by any process.", lambda use: use["gpu_memory"] / _MB)
    sizes = [
        found
        for one in measured
        for usage in list(one.usage.values())[:1]
        if (known := np.isfinite(usage["gpu_capacity"])).any()
        for found in line(
            one.run, "capacity", Series(np.array(one.run.span), usage["gpu_capacity"][known][[0, -1]] / _MB), "limit"
        )
    ]
    return [
        Chart("Step time, ms", times, note="From one saved step to the next, without evaluation.", from_zero=True),
        chart("CPU, cores", "The training process, without its data loaders' own.", lambda use: _rate(use, use["cpu"])),
        chart("Memory, MB", "Resident in the training process.", lambda use: use["memory"] / _MB),
        replace(gpu, lines=[*gpu.lines, *sizes]),
        chart(
            "Recording's overhead, %",
            "The time in which training stood still for reading tensors or for the disk. A lower bound.",
            lambda use: 100 * _rate(use, use["reading"] + use["waiting"]),
        ),
    ]


def _rate(usage: Fields, total: Floats) -> Floats:
    """The growth of a total per second, since the record before."""
    seconds = np.diff(usage["time"], prepend=np.nan)
    return np.where(seconds >= _SHORTEST_SECONDS, np.diff(total, prepend=np.nan) / seconds, np.nan)
