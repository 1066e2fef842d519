"""Where two runs part, beside the tensor in which they do and the growth of the gap."""

from __future__ import annotations

from collections.abc import Sequence
from xml.etree.ElementTree import Element

import numpy as np

from tensortap.core.modes import ModeKeys
from tensortap.trials.analysis.tensor_series import Series
from tensortap.trials.analysis.thinning import thin
from tensortap.trials.diff import Change, Diff, Difference
from tensortap.trials.reader.series import VALUE
from tensortap.trials.report.charts import BUCKETS, Chart, Line, Mark, line
from tensortap.trials.report.facts import as_text
from tensortap.trials.report.figures import Figures
from tensortap.trials.report.markup import Child, element, table
from tensortap.trials.report.run import Run
from tensortap.trials.words import listed

_MOST_NOTES = 8
#: The saved steps that are drawn on either side of the first difference.
_NEARBY = 20


def parting_marks(compared: Diff) -> list[Mark]:
    first = compared.first_difference
    return [Mark(first.step, "they part", "parting")] if first else []


def comparison(compared: Diff, runs: Sequence[Run], figures: Figures) -> list[Child]:
    first = compared.first_difference
    headline = f"The runs part {first.when}." if first else compared.summary
    told = [f"The first tensor to differ is {first.tensor}. {first.detail}."] if first else []
    told += [
        f"In {run.label}, at that step: {finding.message}"
        for run in runs
        for finding in run.diagnosis.findings
        if first and first.mode == "train" and finding.step == first.step > 0
    ]
    only = [
        f"Only in {run.label}: {listed(names)}."
        for run, names in zip(runs, (compared.only_in_a, compared.only_in_b), strict=True)
        if names
    ]
    words = [element("p", text) for text in [*told, *compared.notes[:_MOST_NOTES], *only]]
    words.append(_changes([*compared.settings, *compared.model]))
    charts = [_first_tensor(first, runs), _growth(compared, first)] if first else []
    tone = "parting" if compared.verdict == "different" else "good" if compared.verdict == "same" else "note"
    return [
        element(f"p.headline.{tone}", headline),
        element(f"article.finding.{tone}", element("div.words", *words), figures.grid(charts, "proof")),
    ]


def _changes(changes: Sequence[Change]) -> Element:
    if not changes:
        return element("p.missing", "No difference was recorded in settings, versions or the model's shape.")
    rows = [[f"{one.section}: {one.name}", as_text(one.a), as_text(one.b)] for one in changes]
    return table(["", "A", "B"], rows)


def _first_tensor(first: Difference, runs: Sequence[Run]) -> Chart:
    is_scalar = runs[0].reading(first.tensor).is_scalar
    mode = None if first.mode == "train" else ModeKeys[first.mode.upper()]
    lines = []
    for run, worker in zip(runs, first.workers, strict=True):
        if run.trial.has_tensor(first.tensor):
            series = run.series(first.tensor, VALUE if is_scalar else "l2", worker, mode)
            at = int(np.searchsorted(series.steps, first.mode_step))
            lines += line(run, "", series.where(np.abs(np.arange(len(series.steps)) - at) <= _NEARBY))
    title = first.tensor if is_scalar else f"{first.tensor}, L2 norm"
    return Chart(title, lines, [Mark(first.mode_step, "they part", "parting")], axis=_axis(first), aligned=True)


def _growth(compared: Diff, first: Difference) -> Chart:
    lines = [
        Line(one.name, 0, "plain", Series(*thin(np.array(one.steps), np.array(one.gaps), BUCKETS)), BUCKETS)
        for one in compared.growth
        if one.steps
    ]
    return Chart("The gap, relative to the largest element", lines, (), "log", axis=_axis(first))


def _axis(first: Difference) -> str:
    return "step" if first.mode == "train" else f"{first.mode.upper()} step"
