"""One pass over all tensors, which fills the searchable list and the heat maps and keeps only what is drawn."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tensortap.core.kinds import ACTIVATIONS, PARAMETERS, Kind, TensorInfo
from tensortap.core.statistics import HISTOGRAM
from tensortap.trials.analysis.stored import first_shape, recorded_steps
from tensortap.trials.analysis.tensor_series import SCALARS, Histogram, Series, TensorSeries
from tensortap.trials.reader.incident import Incident
from tensortap.trials.reader.series import VALUE
from tensortap.trials.report.charts import BUCKETS, Line, Mark, line, line_with_trend
from tensortap.trials.report.heat import TOPICS, Heat, HeatMap, Topic
from tensortap.trials.report.run import Run

MOST_LISTED = 5000
#: All listed tensors share these.
_POINTS = 1_200_000
_HISTOGRAMS = 20_000
_MOST_HISTOGRAMS = 16
_MOMENTS = ("min", "max", "mean", "std", "l2")
#: If there are too many tensors, the kinds that come last here are the first to be left out.
_PRIORITY = (*SCALARS, Kind.GRADIENT, Kind.WEIGHT, Kind.MODEL_OUTPUT, Kind.MODEL_INPUT, Kind.LAYER_OUTPUT, Kind.BIAS)
#: The tensors of a layer that are not finite when a NaN arises there, by the stage of the step.
_FAILED = {"forward": {Kind.LAYER_OUTPUT}, "backward": {Kind.GRADIENT}}


@dataclass
class Entry:
    """A tensor in the list. Its `curves` are by statistic, and its `histograms` by the label of the run.

    `alerts` are sentences on when it was not finite.
    """

    name: str
    kind: str
    layer_type: str
    dtype: str
    shape: Sequence[int] | None
    axis: str = "step"
    not_finite_at: int | None = None
    curves: dict[str, list[Line]] = field(default_factory=dict)
    histograms: dict[str, list[Histogram]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    alerts: list[str] = field(default_factory=list)
    marks: list[Mark] = field(default_factory=list)


@dataclass(frozen=True)
class Survey:
    """`entries` are in execution order, of `total` tensors."""

    entries: list[Entry]
    total: int
    heat: dict[Topic, list[Heat]]


def survey(runs: Sequence[Run]) -> Survey:
    infos = {info.name: info for run in runs for info in run.tensors}
    listed = {info.name for info in sorted(infos.values(), key=priority)[:MOST_LISTED]}
    entries: dict[str, Entry] = {}
    heat: dict[Topic, list[Heat]] = {topic: [] for topic in TOPICS}
    for run in runs:
        maps = {topic: HeatMap(topic, run) for topic in TOPICS}
        for info in run.tensors:
            with run.surviving(info.name):
                reading = run.reading(info.name)
                for heat_map in maps.values():
                    heat_map.add(reading)
                if info.name in listed:
                    _enter(entries, run, reading, len(listed) * len(runs))
        for topic, heat_map in maps.items():
            heat[topic] += filter(None, [heat_map.finish()])
    in_order = sorted(entries.values(), key=lambda entry: infos[entry.name].kind not in SCALARS)
    return Survey(in_order, len(infos), heat)


def priority(info: TensorInfo) -> int:
    return _PRIORITY.index(info.kind) if info.kind in _PRIORITY else len(_PRIORITY)


def _enter(entries: dict[str, Entry], run: Run, reading: TensorSeries, among: int) -> None:
    tensor = reading.tensor
    info = reading.info
    mode = run.mode
    passes = run.evaluations(info.name) if reading.is_scalar else None
    if not passes and not any(map(reading.series, _statistics(reading))):
        mode = next((other for other in (mode, *run.trial.modes()) if len(recorded_steps(tensor, other))), mode)
        reading = run.reading(info.name, mode=mode)
    shape = first_shape(tensor, mode)
    axis = "step" if mode is run.mode else f"{mode.name} step"
    entry = entries.setdefault(info.name, Entry(info.name, info.kind.value, info.layer_type, tensor.dtype, shape, axis))
    found = {name: series for name in _statistics(reading) if (series := reading.series(name))}
    for name in ("nonfinite_count", "zero_share", "saturated"):
        if len(found) > 1 and name in found and not found[name].values.any():
            del found[name]
    buckets = min(max(_POINTS // (2 * among * max(len(found), 1)), 2), BUCKETS // 2)
    for name, series in found.items():
        is_dense = name == VALUE and buckets == BUCKETS // 2
        lines = line_with_trend(run, "", series) if is_dense else line(run, "", series, buckets=buckets)
        entry.curves.setdefault(name, []).extend(lines)
    _note_non_finite(entry, run, info, found, run.incident if mode is run.mode else None)
    if passes:
        entry.curves.setdefault(VALUE, []).extend(line(run, "evaluation", passes, "passes", buckets))
    if not reading.is_scalar and (
        histograms := reading.histograms(min(max(_HISTOGRAMS // among, 2), _MOST_HISTOGRAMS))
    ):
        entry.histograms[run.label] = histograms
    if reading.passed_over:
        entry.notes = ["It was saved at more steps than are read for the report. A spike between these would not show."]


def _note_non_finite(
    entry: Entry, run: Run, info: TensorInfo, found: Mapping[str, Series], incident: Incident | None
) -> None:
    """A tensor is saved at only some steps, so the incident knows better when its values went wrong."""
    firsts = [
        int(step)
        for name, series in found.items()
        for step in series.steps[series.values > 0 if name == "nonfinite_count" else ~np.isfinite(series.values)][:1]
    ]
    step = min(firsts, default=None)
    alert = "" if step is None else f"Not finite at step {step:,}."
    if incident:
        entry.marks.append(Mark(incident.step, run.labelled("first NaN"), "error"))
    if incident and (step is None or step > incident.step):
        is_of_layer = bool(incident.layer) and (info.model, info.layer) == (incident.model, incident.layer)
        later = "" if step is None else f" Of this tensor's saved steps, {step:,} is the first to show it."
        if is_of_layer:
            where = "this layer" if incident.exact else "or near this layer"
            alert = f"The run's first NaN arose in {where} at step {incident.step:,}.{later}"
            step = incident.step if incident.exact and info.kind in _FAILED.get(incident.stage, ()) else step
        elif step is not None:
            alert = f"The run's first NaN arose at step {incident.step:,}.{later}"
    entry.alerts += [run.labelled(alert)] * bool(alert)
    entry.not_finite_at = min((one for one in (step, entry.not_finite_at) if one is not None), default=None)


def _statistics(reading: TensorSeries) -> list[str]:
    if reading.is_scalar:
        return [VALUE]
    kind = reading.info.kind
    asked = reading.tensor.statistics
    names = [*_MOMENTS, "nonfinite_count", "zero_share"]
    names += ["update_ratio"] * (kind in PARAMETERS) + ["dead_units", "saturated"] * (kind in ACTIVATIONS)
    # smdebug stored just the statistics that were asked for, so any of them may be all that there is.
    if not all(map(reading.series, _MOMENTS)):
        names += [name for name in asked if name not in names and name != HISTOGRAM]
    return names
