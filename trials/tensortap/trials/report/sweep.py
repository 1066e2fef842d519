"""The page of a sweep: its table, and the curves of all its runs overlaid."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from tensortap.trials.analysis.tensor_series import Series
from tensortap.trials.analysis.thinning import thin
from tensortap.trials.report.charts import Chart, Line
from tensortap.trials.report.figures import Figures
from tensortap.trials.report.markup import element
from tensortap.trials.report.page import body_of
from tensortap.trials.report.tensors import Survey
from tensortap.trials.report.verdict import tone_of
from tensortap.trials.results import Curves
from tensortap.trials.sweep import Row, Sweep
from tensortap.trials.words import counted

#: The best runs have a colour each, as page.css lists them. The others are grey.
_COLOURED = 10
_MOST_METRICS = 12
_BUCKETS = 200
_LOSS_POINTS = 60


class SweepPage:
    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        heading = f"A sweep of {counted(len(sweep.rows), 'run')}"
        self.title = f"{heading} · tensortap"
        self.metadata: list[Mapping[str, Any]] = []  # a row's settings have no secrets left
        self.figures = Figures()
        self.survey = Survey([], 0, {})
        width = max(max(row.steps or 0 for row in sweep.rows) // _LOSS_POINTS, 1)
        smoothing = f"Each point is the mean over {width:,} steps, which hides short spikes." * (width > 1)
        losses = [
            self._chart("Evaluation loss", lambda curves: curves.eval_loss, "Each point is the mean over a pass."),
            self._chart("Training loss", lambda curves: _smoothed(curves.loss, width), smoothing),
        ]
        metrics = [self._metric(name) for name in sweep.metric_names[:_MOST_METRICS]]
        curves = [self.figures.grid(losses, "grid.pairs.tall"), self.figures.grid(metrics)]
        sections = {
            "Runs": [self._table(), *(element("p.hint", note) for note in sweep.notes())],
            "Curves": curves if self.figures else [element("p.missing", "No run recorded a loss or a metric.")],
        }
        if problems := [_problem(row) for row in sweep.rows if row.diagnosis and not row.diagnosis.ok]:
            sections["Problems"] = [element("div.card", *problems)]
        self.body = body_of([element("header", element("h1", heading))], sections)

    def _metric(self, name: str) -> Chart:
        return self._chart(name, lambda curves: curves.metrics.get(name, Series()))

    def _chart(self, title: str, series_of: Callable[[Curves], Series], note: str = "") -> Chart:
        lines = [
            Line(row.name, 0, "plain", Series(*thin(*series, _BUCKETS)), _BUCKETS, min(rank, _COLOURED))
            for rank, row in enumerate(self._sweep.rows)
            if (series := series_of(row.curves))
        ]
        return Chart(title, lines, note=note)

    def _table(self) -> Element:
        headers, lines = self._sweep.table()
        head = (element("th.by" if header == self._sweep.by else "th", header) for header in headers)
        rows = [
            element(
                "tr",
                element("td", element(f"i.rank{min(rank, _COLOURED)}"), name),
                *(element("td", cell) for cell in cells),
                element(f"td.verdict.{tone_of(row.diagnosis) if row.diagnosis else 'error'}", verdict),
            )
            for rank, (row, (name, *cells, verdict)) in enumerate(zip(self._sweep.rows, lines, strict=True))
        ]
        table = element("table", element("tr", *head), *rows)
        return element("div.card.runs", table, tabindex="0", role="region", aria_label="The runs")


def _problem(row: Row) -> Element:
    assert row.diagnosis is not None
    finding = row.diagnosis.findings[0]
    return element("p", element("b", row.name), " ", element("code", finding.rule), f" {finding.message}")


def _smoothed(series: Series, width: int) -> Series:
    """The mean over each `width` steps. All runs get the same windows, so equal losses give equal curves."""
    _, windows, counts = np.unique(series.steps // width, return_inverse=True, return_counts=True)
    steps, values = (np.bincount(windows, column) / counts for column in series)
    return Series(steps.astype(np.int64), values)
