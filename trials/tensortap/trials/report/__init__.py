"""One HTML file that shows a trial, two side by side, or a sweep. It works offline, and is small enough to mail."""

from __future__ import annotations

from dataclasses import dataclass

from tensortap.trials.diagnosis import Diagnosis
from tensortap.trials.diff import Diff, diff
from tensortap.trials.report.packing import pack, plotly_source
from tensortap.trials.report.page import Page
from tensortap.trials.report.run import Run
from tensortap.trials.report.sweep import SweepPage
from tensortap.trials.sweep import Sweep
from tensortap.trials.trial import Trial, no_refresh

__all__ = ["Report", "report", "sweep_report"]


@dataclass(frozen=True)
class Report:
    """`diagnoses` has one for each trial."""

    html: bytes
    diagnoses: tuple[Diagnosis, ...]
    diff: Diff | None


def report(trial: Trial, other: Trial | None = None) -> Report:
    """Makes a trial's report. For a running job, it shows the steps that had arrived by then."""
    plotly = plotly_source()  # before the long read, which its absence would waste
    trials = [trial, other] if other else [trial]
    for one in trials:
        one.maybe_refresh()
    with no_refresh(trials):
        runs = [Run(one, number, "AB"[number] if other else "") for number, one in enumerate(trials)]
        for run in runs:
            run.longest = max(one.span[1] for one in runs)
        compared = diff(trial, other) if other else None
        page = Page(runs, compared)
    return Report(pack(page, plotly), tuple(run.diagnosis for run in runs), compared)


def sweep_report(sweep: Sweep) -> bytes:
    """The page of a sweep's table and overlaid curves."""
    return pack(SweepPage(sweep), plotly_source())
