"""The charts that bear a finding out: the statistic that its rule looks at, of the tensors that it names."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from tensortap.core.errors import TensortapError
from tensortap.core.format.events.wiring import AttentionLogitEvent
from tensortap.core.kinds import ACTIVATIONS, GRADIENT_NORM, PARAMETERS, Kind, TensorInfo
from tensortap.trials.analysis.progress import progress_of
from tensortap.trials.analysis.record import record_of
from tensortap.trials.analysis.stored import events_of, layer_of
from tensortap.trials.analysis.tensor_series import Series, spread
from tensortap.trials.reader.series import VALUE
from tensortap.trials.report.charts import Chart, Mark, line
from tensortap.trials.report.curves import loss_chart, metric_chart, objectives, rate_chart
from tensortap.trials.report.pictures import Picture, bars, diagram
from tensortap.trials.report.resources import Resources, resource_charts
from tensortap.trials.report.run import Run
from tensortap.trials.rules import Finding
from tensortap.trials.rules.charts import ChartSpec, Diagram, Measures, RangeChart, RunChart, StatisticChart, UnitsChart
from tensortap.trials.rules.specs import charts_of

_MOST_LINES = 4
_BUCKETS = 200
_NEARBY = 16


def charts_for(run: Run, finding: Finding) -> list[Chart | Picture]:
    """At most two of the charts that the finding's rule names."""
    marks = [] if finding.step is None else [Mark(finding.step, f"step {finding.step}", finding.severity)]
    specs = charts_of(finding.rule)
    drawn = {chart.title: chart for spec in specs if (chart := _draw(spec, run, finding, marks))}.values()
    # With nothing near the step, what there is still shows the state before and after.
    return ([chart for chart in drawn if _shows(finding, chart)] or list(drawn))[:2]


def _draw(spec: ChartSpec, run: Run, finding: Finding, marks: Sequence[Mark]) -> Chart | Picture:
    match spec:
        case Measures() | Diagram():
            return _picture(spec, run, finding)
        case StatisticChart():
            return _statistic(spec, run, finding, marks)
        case UnitsChart():
            return _units(spec, run, finding, marks)
        case RangeChart():
            return _range(spec, run, finding, marks)
        case RunChart.LOSS:
            return loss_chart([run], marks)
        case RunChart.LOSS_NEAR_STEP:
            is_long = run.span[1] - run.span[0] >= 6 * _NEARBY
            return _nearby("Loss", objectives(run), run, finding, marks) if is_long else loss_chart([run], marks)
        case RunChart.GRADIENT_NORM_NEAR_STEP:
            return _nearby("Gradient norm", [GRADIENT_NORM.name], run, finding, marks)
        case RunChart.LEARNING_RATE_JUMP:
            return _rate_jump(run, finding, marks)
        case RunChart.LOSS_AFTER_RATE_JUMP:
            return loss_chart([run], marks) if _rate_jump(run, finding, marks) else Chart("", [])
        case RunChart.LOSS_AND_BASELINE:
            return _loss_and_baseline(run, marks)
        case RunChart.ATTENTION_LOGIT:
            return _attention_logit(run, marks)
        case RunChart.METRIC:
            return _metric(run, finding, marks)
        case RunChart.STEP_TIME | RunChart.MEMORY:
            title = "Memory" if spec is RunChart.MEMORY else "Step time"
            found = (chart for chart in resource_charts([Resources(run)]) if chart.title.startswith(title))
            return replace(next(found, Chart("", [])), marks=marks)
        case RunChart.RANK_DRIFT:
            return _drift(run, finding, marks)
        case RunChart.LEARNING_RATE:
            return rate_chart([run], marks)
        case RunChart.CHANGING_LEARNING_RATE:
            chart = rate_chart([run], marks)
            changes = any(len(set(one.series.values)) > 1 for one in chart.lines)
            return chart if finding.step and changes else Chart("", [])


def _shows(finding: Finding, chart: Chart | Picture) -> bool:
    """Whether the chart has anything from the finding's step on. Non-finite values long after it do not count."""
    if finding.step is None or not chart or isinstance(chart, Picture):
        return bool(chart)
    steps, values = map(np.concatenate, zip(*(one.series for one in chart.lines), strict=True))
    is_soon = steps <= finding.step + _NEARBY + finding.step / _BUCKETS
    return bool(((steps >= finding.step - 1) & (is_soon | np.isfinite(values))).any())


def _picture(spec: Measures | Diagram, run: Run, finding: Finding) -> Picture:
    """A malformed event costs only its picture."""
    with suppress(TensortapError, TypeError, ValueError, LookupError), np.errstate(all="ignore"):
        record = record_of(run.trial)
        if isinstance(spec, Diagram):
            return diagram(spec.title, spec.rows(record, finding))
        return bars(spec.title, spec.measure(record, finding), spec.scale == "share")
    return Picture(spec.title, [])


def _rate_jump(run: Run, finding: Finding, marks: Sequence[Mark]) -> Chart:
    """The first steps of a warm-up double the rate too, and do not count."""
    rates = [info.name for info in run.of_kind(Kind.LEARNING_RATE)[:_MOST_LINES]]
    chart = _nearby("Learning rate", rates, run, finding, marks)
    later = [one.series.values[one.series.steps > run.span[0] + 1] for one in chart.lines]
    return chart if any((values[1:] > 1.99 * values[:-1]).any() for values in later) else Chart("", [])


def _loss_and_baseline(run: Run, marks: Sequence[Mark]) -> Chart:
    chart = loss_chart([run], marks)
    with run.surviving("The loss of guessing"), np.errstate(all="ignore"):
        if chart and (baseline := progress_of(record_of(run.trial)).baseline) > 0:
            level = line(run, "guessing", Series(np.array(run.span), np.full(2, baseline)), "limit")
            return replace(chart, lines=[*chart.lines, *level])
    return chart


def _attention_logit(run: Run, marks: Sequence[Mark]) -> Chart:
    logits = {event.step: event.logit for event in reversed(events_of(run.trial, AttentionLogitEvent))}
    steps = sorted(logits)
    series = Series(np.array(steps, np.int64), np.array([logits[step] for step in steps], float))
    return Chart("Largest attention logit", line(run, "", series), marks, "log")


def _metric(run: Run, finding: Finding, marks: Sequence[Mark]) -> Chart:
    """The metric in `where`, or else the first that the message names. Keras logs `val_accuracy` as `accuracy`."""
    infos = run.of_kind(Kind.METRIC, Kind.SCALAR)
    words = {name for word in finding.message.split() for name in (word, word.removeprefix("val_"))}
    named = _named(infos, finding) or [info for info in infos if info.name.removeprefix("scalar/") in words]
    return metric_chart([run], named[0].name, marks) if named else Chart("", [])


def _nearby(title: str, names: Sequence[str], run: Run, finding: Finding, marks: Sequence[Mark]) -> Chart:
    """Single numbers around the finding's step."""
    if finding.step is None:
        return Chart("", [])
    lines = [
        found
        for name in filter(run.trial.has_tensor, names)
        for series in [run.series(name, VALUE, _worker(run, finding)) or run.series(name, VALUE)]
        for found in line(
            run, name.removeprefix("scalar/"), series.where(np.abs(series.steps - finding.step) <= _NEARBY)
        )
    ]
    return Chart(f"{title}, around that step", lines, marks)


def _worker(run: Run, finding: Finding) -> str | None:
    """A finding at the incident's step is drawn for the worker on which the NaN began."""
    return run.incident.worker if run.incident and finding.step == run.incident.step else None


def _named(infos: Sequence[TensorInfo], finding: Finding) -> list[TensorInfo]:
    """`where` is a name, a list of them that may end in `and 3 more`, or two layers with an arrow between."""
    words = {finding.where, *re.split(", | -> ", re.sub(r" and \d+ more$", "", finding.where))} - {""}
    return [info for info in infos if words & {info.name, info.parameter, layer_of(info), f"{info.model}_{info.layer}"}]


def _statistic(spec: StatisticChart, run: Run, finding: Finding, marks: Sequence[Mark]) -> Chart:
    infos = run.of_kind(*spec.kinds)
    worker = _worker(run, finding)
    chosen = _named(infos, finding)[:_MOST_LINES]
    if spec.fill:
        # A layer's first parameter is its weight.
        firsts = list({(info.model, info.layer or info.name): info for info in reversed(infos)}.values())[::-1]
        rest = [info for info in firsts if info not in chosen]
        chosen += [rest[index] for index in spread(len(rest), _MOST_LINES - len(chosen))]
    lines = [
        found
        for info in chosen
        for series in [run.series(info.name, spec.statistic, worker) or run.series(info.name, spec.statistic)]
        for found in line(run, info.name, series, buckets=_BUCKETS)
    ]
    return Chart(spec.title, lines, marks, spec.scale)


def _units(spec: UnitsChart, run: Run, finding: Finding, marks: Sequence[Mark]) -> Chart:
    """After a functional activation, the units are those of the next layer's input. So the worst nearby is taken."""
    infos = run.of_kind(*ACTIVATIONS)
    named = set(_named(infos, finding))
    last = max((place for place, info in enumerate(infos) if info in named), default=len(infos))
    nearby = [info for info in infos if info in named and info.kind is not Kind.LAYER_INPUT] or list(named)
    found = {info.name: run.series(info.name, spec.statistic) for info in nearby[:_MOST_LINES] + infos[last + 1 :][:3]}
    worst = max(found, key=lambda name: np.nansum(found[name].values), default=None)
    return Chart(spec.title, line(run, worst, found[worst], buckets=_BUCKETS) if worst else [], marks, "share")


def _range(spec: RangeChart, run: Run, finding: Finding, marks: Sequence[Mark]) -> Chart:
    infos = run.of_kind(spec.kind)
    lines = [
        found
        for info in (_named(infos, finding) or infos)[:1]
        for statistic in ("max", "mean", "min")
        for found in line(run, f"{info.name}, {statistic}", run.series(info.name, statistic), buckets=_BUCKETS)
    ]
    return Chart(spec.title, lines, marks, "linear")


def _drift(run: Run, finding: Finding, marks: Sequence[Mark]) -> Chart:
    names = [info.name for info in _named(run.of_kind(*PARAMETERS), finding)[:1]]
    lines = []
    for name in names:
        first = run.series(name, "l2", run.workers[0])
        for worker in run.workers[1:]:
            other = run.series(name, "l2", worker)
            steps, ours, theirs = np.intersect1d(first.steps, other.steps, return_indices=True)
            lines += line(run, worker, Series(steps, other.values[theirs] - first.values[ours]), buckets=_BUCKETS)
    return Chart(f"Norm of {''.join(names)}, less that on the first worker", lines, marks, "linear")
