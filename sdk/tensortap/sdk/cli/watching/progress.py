"""A job's progress as short texts."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tensortap.core.kinds import Kind
from tensortap.core.modes import ModeKeys
from tensortap.core.statistics import Floats
from tensortap.trials import Trial
from tensortap.trials.analysis.curves import of_kind, scalar_curve
from tensortap.trials.analysis.evaluations import evaluation_curve
from tensortap.trials.analysis.stored import last_sign_of_life, timeline_of, training_mode, worker_states

_MOST_LOSSES = 3
_MOST_RATES = 3
_SPEED_SECONDS = 30.0
#: A speed is out of date when no step has come for this long, and for this many steps' time.
_QUIET_SECONDS = 8.0
_QUIET_STEPS = 10
#: A trend sets the last fifth of the loss, but no more than this, against as many values before.
_SHORTEST_WINDOW = 4
_LONGEST_WINDOW = 2000
_BARS = "▁▂▃▄▅▆▇█"
_SPARKS = 24


@dataclass(frozen=True)
class ProgressRow:
    """One line of progress. `spark` is a sparkline of the whole run, for a terminal."""

    label: str
    text: str
    spark: str = ""


@dataclass(frozen=True)
class Progress:
    """A job's progress. `steps` counts the steps of all modes."""

    status: str
    steps: int
    rows: tuple[ProgressRow, ...]


def progress_of(trial: Trial) -> Progress:
    trial = trial.with_health_record()
    mode = training_mode(trial)
    return Progress(
        trial.status, trial.step_count(), (*_steps(trial, mode), *_losses(trial, mode), *_rates(trial, mode))
    )


def _steps(trial: Trial, mode: ModeKeys) -> Iterator[ProgressRow]:
    if count := trial.step_count(mode):
        yield ProgressRow("step", f"{count - 1}{_speed(trial, mode)}")
    elif count := trial.step_count():
        yield ProgressRow("evaluation step", str(count - 1))
    else:
        yield ProgressRow("steps", "0")


def _speed(trial: Trial, mode: ModeKeys) -> str:
    """The training speed, by the job's own clock, so that neither the upload nor our polling affects it."""
    timeline = timeline_of(trial)
    steps, rows = timeline.select(timeline.keys, mode)
    if len(steps) < 2:
        return ""
    times = timeline.times[rows]
    first = min(int(np.argmax(times >= times[-1] - _SPEED_SECONDS)), len(steps) - 2)
    if not (seconds := (times[-1] - times[first]) / (steps[-1] - steps[first])) > 0:
        return ""
    is_quiet = last_sign_of_life(trial) - timeline.times.max() > max(_QUIET_SECONDS, _QUIET_STEPS * seconds)
    if trial.status == "running" and (is_quiet or any(worker.stacks for worker in worker_states(trial))):
        return " (standing still)"
    number = 1 / seconds if seconds <= 1 else seconds
    return f" ({number:.{'0f' if number >= 100 else '3g'}} {'steps/s' if seconds <= 1 else 's/step'})"


def _losses(trial: Trial, mode: ModeKeys) -> Iterator[ProgressRow]:
    losses = of_kind(trial, Kind.LOSS)
    trained = [tensor for tensor in losses if tensor.info.objective] or losses
    for tensor in trained[:_MOST_LOSSES]:
        if len(values := scalar_curve(tensor, mode)[1]):
            text = " ".join(filter(None, (f"{values[-1]:.4g}", trend(values))))
            yield ProgressRow("loss" if len(trained) == 1 else tensor.name, text, spark(values))
    for tensor in losses[:_MOST_LOSSES] if mode is ModeKeys.TRAIN else ():
        if len(values := evaluation_curve(tensor)[1]):
            yield ProgressRow("eval loss", f"{values[-1]:.4g}", spark(values))
            break


def _rates(trial: Trial, mode: ModeKeys) -> Iterator[ProgressRow]:
    rates = [scalar_curve(tensor, mode)[1] for tensor in of_kind(trial, Kind.LEARNING_RATE)[:_MOST_RATES]]
    if texts := [f"{values[-1]:.3g}" for values in rates if len(values)]:
        yield ProgressRow("lr", " ".join(texts))


def trend(values: Floats) -> str:
    """The loss's trend: `flat` unless its median has moved by more than its noise. Empty if unknown."""
    window = min(len(values) // 5, _LONGEST_WINDOW)
    before, recent = (part[np.isfinite(part)] for part in (values[-2 * window : -window], values[-window:]))
    if min(window, len(before), len(recent)) < _SHORTEST_WINDOW or not math.isfinite(values[-1]):
        return ""
    change = np.median(recent) - np.median(before)
    noise = np.median(np.abs(np.diff(recent)))
    return "flat" if abs(change) <= 5 * noise / math.sqrt(len(recent)) else "falling" if change < 0 else "rising"


def spark(values: Floats) -> str:
    """The mean of each stretch as a bar, and `!` for a stretch with a NaN or an infinity."""
    with np.errstate(all="ignore"):
        means = np.array([part.mean() for part in np.array_split(values, min(len(values), _SPARKS))])
        finite = np.isfinite(means)
        if finite.any() and means[finite].min() > 0 and means[finite].max() > 100 * means[finite].min():
            means = np.log(means)
        low = means.min(initial=np.inf, where=finite)
        high = means.max(initial=-np.inf, where=finite)
        levels = np.nan_to_num((means - low) / (high - low), posinf=0, neginf=0) * (len(_BARS) - 1)
    return "".join(_BARS[round(level)] if ok else "!" for level, ok in zip(levels, finite, strict=True))
