"""What the page draws, as data. assets/lines.js draws it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tensortap.core.format.events.incidents import SPIKE
from tensortap.trials.analysis.tensor_series import Series
from tensortap.trials.analysis.thinning import thin
from tensortap.trials.report.run import Run
from tensortap.trials.rules.charts import Scale

#: `raw` is drawn faintly behind the `trend` that follows it, and `passes` are those of evaluation.
Role = Literal["plain", "raw", "trend", "passes", "limit"]
BUCKETS = 500
_TREND_POINTS = 100
_FEWEST_FOR_A_TREND = 5
_MOST_MARKS = 12


@dataclass(frozen=True)
class Line:
    """Get one from `line`. The series has been thinned to `buckets`. In a sweep, the run's `rank` gives its colour."""

    label: str
    run: int
    role: Role
    series: Series
    buckets: int
    rank: int | None = None
    is_thinned: bool = False


@dataclass(frozen=True)
class Mark:
    """A vertical line. Its `tone` is a finding's severity, or `parting`."""

    step: int
    label: str
    tone: str


@dataclass(frozen=True)
class Chart:
    title: str
    lines: Sequence[Line]
    marks: Sequence[Mark] = ()
    scale: Scale = "auto"
    note: str = ""
    from_zero: bool = False
    axis: str = "step"
    #: Steps that the axis includes, whether or not a line reaches them.
    span: Sequence[int] = ()
    #: Whether two runs' lines should go through the same steps, so that they part only where the values do.
    aligned: bool = False

    def __bool__(self) -> bool:
        return bool(self.lines)


def line(run: Run, label: str, series: Series, role: Role = "plain", buckets: int = BUCKETS) -> list[Line]:
    """A list of one thinned line, or an empty list if the series is empty."""
    thinned = Series(*thin(*series, buckets))
    is_thinned = len(thinned.steps) < len(series.steps)
    return [Line(run.labelled(label), run.number, role, thinned, buckets, is_thinned=is_thinned)] if series else []


def line_with_trend(run: Run, label: str, series: Series) -> list[Line]:
    """A long and noisy series gets a running median, without which two of them could not be told apart."""
    finite = series.where(np.isfinite(series.values))
    count = min(_TREND_POINTS, len(finite.steps) // _FEWEST_FOR_A_TREND)
    if count < _TREND_POINTS // 4 or np.mean(np.diff(np.sign(np.diff(finite.values))) != 0) < 0.3:
        return line(run, label, series)
    # Two runs get the same windows, so that their medians agree wherever their values do.
    width = max(run.longest // _TREND_POINTS, _FEWEST_FOR_A_TREND * int(np.median(np.diff(finite.steps))), 1)
    starts = np.flatnonzero(np.diff(finite.steps // width)) + 1
    steps, values = (np.array([np.median(part) for part in np.split(column, starts)]) for column in finite)
    trend = Series(steps.astype(np.int64), values)
    return [*line(run, label, series, "raw"), *line(run, f"median of {width:,} steps", trend, "trend")]


def marks_of(runs: Iterable[Run]) -> list[Mark]:
    """The findings that have a step, and the spikes that were saved as incidents, even if no rule minds them."""
    marks = []
    for run in runs:
        found = [
            (finding.step, finding.rule, finding.severity)
            for finding in run.diagnosis.findings
            if finding.step is not None and finding.rule != "incomplete_record"
        ]
        marked = {step for step, _, _ in found}
        found += [
            (one.step, SPIKE, "note") for one in run.trial.incidents() if one.kind == SPIKE and one.step not in marked
        ]
        marks += [Mark(step, run.labelled(label), tone) for step, label, tone in found[:_MOST_MARKS]]
    return marks
