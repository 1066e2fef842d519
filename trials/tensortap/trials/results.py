"""What a run achieved and what it cost: the few numbers by which people judge it."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from tensortap.core.kinds import GRADIENT_NORM, Kind
from tensortap.core.modes import ModeKeys
from tensortap.core.statistics import Floats
from tensortap.trials.analysis.curves import of_kind, scalar_curve
from tensortap.trials.analysis.evaluations import passes_of
from tensortap.trials.analysis.record import record_of
from tensortap.trials.analysis.stored import training_mode, usage_of
from tensortap.trials.analysis.tensor_series import Series
from tensortap.trials.analysis.timing import step_seconds
from tensortap.trials.boosting import first_loss, is_boosting
from tensortap.trials.logged import PREFIX, is_bookkeeping, logged_metrics
from tensortap.trials.reader.tensor import TensorReader
from tensortap.trials.reader.trial import TrialReader

_MOST_SMOOTHED = 30
_LOGGED_EVALUATION_LOSS = re.compile(r"(e?val|valid|validation)[\W_]loss|loss[\W_](e?val|valid|validation)", re.I)
_COPY_OF_LOSS = re.compile(r"((train|e?val|valid|validation)[\W_])?loss(_epoch|_step|/train|/e?val)?", re.I)


@dataclass(frozen=True)
class Curves:
    """A run's single numbers by training step. A pass of evaluation is one point, its mean."""

    loss: Series = field(default_factory=Series)
    eval_loss: Series = field(default_factory=Series)
    metrics: dict[str, Series] = field(default_factory=dict)


@dataclass(frozen=True)
class Results:
    """A number that was not recorded is None.

    Attributes:
        loss: The training loss, smoothed over the last steps. It is NaN or infinite if the last one is.
        eval_loss: The mean over the last pass of evaluation.
        metrics: The last value of each.
        step_time: The median, in seconds.
        memory: The peak resident memory of the largest worker, in bytes.
        gpu_memory: The most that was in use on a GPU, in bytes.
    """

    loss: float | None = None
    eval_loss: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    step_time: float | None = None
    memory: int | None = None
    gpu_memory: int | None = None


def curves_of(trial: TrialReader) -> Curves:
    trial = trial.with_health_record()
    mode = training_mode(trial)
    losses = of_kind(trial, Kind.LOSS)
    metrics = _metrics(trial, mode)
    if is_boosting(record := record_of(trial)):  # all its sets are evaluated in the same step
        found = (first_loss(record, is_training) for is_training in (True, False))
        loss, eval_loss = (Series(one.samples.steps, one.samples.values) if one else Series() for one in found)
        return Curves(loss, eval_loss, metrics)
    logged = [series for name, series in metrics.items() if _LOGGED_EVALUATION_LOSS.fullmatch(name)]
    loss = next(filter(None, (Series(*scalar_curve(tensor, mode)) for tensor in losses)), Series())
    eval_loss = next(filter(None, (_evaluations(trial, tensor) for tensor in losses)), Series())
    return Curves(loss, eval_loss or next(iter(logged), Series()), metrics)


def results_of(trial: TrialReader, curves: Curves) -> Results:
    trial = trial.with_health_record()
    times = step_seconds(trial, training_mode(trial))
    usages = [usage for worker in trial.workers() if (usage := usage_of(trial, worker))]
    return Results(
        loss=_smoothed_end(curves.loss.values) if curves.loss else None,
        eval_loss=float(curves.eval_loss.values[-1]) if curves.eval_loss else None,
        metrics={name: float(series.values[-1]) for name, series in curves.metrics.items()},
        step_time=float(np.median(times.values)) if times else None,
        memory=_peak([usage["peak_memory"] for usage in usages]),
        gpu_memory=_peak([usage["gpu_memory"] for usage in usages]),
    )


def telling_metrics(names: Iterable[str]) -> list[str]:
    """The metrics that a summary shows, those of evaluation first. Counters and copies of the loss are left out."""
    kept = [name for name in dict.fromkeys(names) if not (is_bookkeeping(name) or _COPY_OF_LOSS.fullmatch(name))]
    return sorted(kept, key=lambda name: not re.search("val|test", name, re.I))


def _metrics(trial: TrialReader, mode: ModeKeys) -> dict[str, Series]:
    """What the script logged, and then what was recorded at each batch under another name."""
    metrics = {name: Series(found.steps, found.values) for name, found in logged_metrics(trial).items()}
    for tensor in (*of_kind(trial, Kind.METRIC), *of_kind(trial, Kind.SCALAR)):
        name = tensor.name.removeprefix(PREFIX)
        if tensor.is_scalar and name not in metrics and tensor.name != GRADIENT_NORM.name:
            trained = metrics[name] = Series(*scalar_curve(tensor, mode))
            metrics[f"eval_{name}" if trained else name] = _evaluations(trial, tensor)
    return {name: series for name, series in metrics.items() if series}


def _smoothed_end(values: Floats) -> float:
    last = values[-max(1, min(len(values) // 10, _MOST_SMOOTHED)) :]
    return float(last[np.isfinite(last)].mean() if np.isfinite(last[-1]) else last[-1])


def _evaluations(trial: TrialReader, tensor: TensorReader) -> Series:
    """A last pass that is shorter than the one before is left out, unless the run completed: it was cut short."""
    if not trial.step_count(ModeKeys.EVAL):
        return Series()
    passes = passes_of(tensor)
    series = Series(passes.last_train_steps, passes.means)
    is_cut = len(passes.lengths) > 1 and passes.lengths[-1] < passes.lengths[-2] and trial.status != "completed"
    return series.where(slice(-1)) if is_cut else series


def _peak(sizes: list[Floats]) -> int | None:
    everything = np.concatenate([np.empty(0), *sizes])
    return int(everything[np.isfinite(everything)].max(initial=0)) or None
