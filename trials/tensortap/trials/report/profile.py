"""The section on where a step's time and memory go."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensortap.trials.analysis.tensor_series import Series
from tensortap.trials.profile.summary import profile
from tensortap.trials.profile.tables import tables_of
from tensortap.trials.profile.timing import PHASE_NAMES, Timing, timings_of, why_no_profile
from tensortap.trials.report.charts import Chart, line
from tensortap.trials.report.figures import Figures
from tensortap.trials.report.markup import Child, element, table
from tensortap.trials.report.run import Run

_MOST_WORKERS = 4
_MOST_PHASES = 6
_POINTS = 60
_SMALLEST_SHARE = 0.02


def profile_section(runs: Sequence[Run], figures: Figures) -> list[Child]:
    parts: list[Child] = []
    for run in runs:
        with run.surviving("The profile"):
            trial = run.trial.with_health_record()
            if not (timings := timings_of(trial)):
                parts.append(element("p.missing", run.labelled(f"Not recorded. {why_no_profile(trial)}")))
                continue
            shown = sorted(timings, key=lambda one: one.whole.share("communication"))[:_MOST_WORKERS]
            charts = [_by_phase(run, one, len(timings) > 1) for one in timings if one in shown]
            cards = [
                element("div.card", element("h3", run.labelled(one.title)), table(one.headers, one.rows))
                for one in tables_of(profile(trial))
            ]
            parts += [figures.grid(charts), element("div.cards", *cards)]
    return parts


def _by_phase(run: Run, timing: Timing, with_name: bool) -> Chart:
    """The mean of each stretch of steps, for the phases that take most."""
    ends = np.unique(np.linspace(0, len(timing.steps) - 1, _POINTS + 1).astype(int))
    steps = timing.steps[ends]
    means = 1000 * np.diff(np.cumsum(timing.seconds, axis=0)[ends], axis=0) / np.diff(steps)[:, None]
    largest = sorted(PHASE_NAMES, key=timing.whole.share, reverse=True)[:_MOST_PHASES]
    lines = [
        found
        for column, (phase, name) in enumerate(PHASE_NAMES.items())
        if phase in largest and timing.whole.share(phase) >= _SMALLEST_SHARE
        for found in line(run, name, Series(steps[1:] - 1, means[:, column]))
    ]
    title = f"A step's time by phase{f' on {timing.worker}' * with_name}, ms"
    return Chart(title, lines, scale="linear", note="Without the first step.", from_zero=True)
