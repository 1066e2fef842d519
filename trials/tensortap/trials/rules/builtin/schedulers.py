"""A learning-rate scheduler that is stepped at the wrong pace, never, or for the wrong optimizer."""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np

from tensortap.core.format.events.loop import (
    SchedulerEvent,
    WatchedMetricEvent,
)
from tensortap.trials.analysis.progress import progress_of
from tensortap.trials.analysis.record import Record
from tensortap.trials.analysis.samples import Samples
from tensortap.trials.analysis.stored import events_of
from tensortap.trials.rules import charts, measures
from tensortap.trials.rules.builtin import base
from tensortap.trials.rules.builtin.base import rule
from tensortap.trials.rules.builtin.learning_rate import had_levelled
from tensortap.trials.rules.finding import Finding
from tensortap.trials.words import counted, number, percent

#: What is wrong, what to do, and whether that is more than a note.
Fault = tuple[str, str, bool]
_LEAST_UPDATES = 32
_SCORES = re.compile("acc|auc|f1|precision|recall|iou", re.IGNORECASE)
_PER_UPDATE = "Call scheduler.step() after each optimizer.step(), or give the schedule its lengths in epochs."
_NOT_PER_PASS = "Call scheduler.step() only when the optimizer steps, not after each backward pass."
_PER_EPOCH = "Call scheduler.step() once for each epoch, or give the schedule its lengths in updates."


@rule(
    base.LEARNING_RATES,
    order=76,
    family=base.LOOP,
    explains=base.NO_PROGRESS | {"loss_spike"},
    charts=[charts.RunChart.LEARNING_RATE, measures.SCHEDULER_CALLS, charts.LOSS],
    applies_to="phase",
)
def scheduler_misused(record: Record) -> Iterator[Finding]:
    """The calls of a scheduler do not fit its schedule, or it sets the rate of an optimizer that is not in use."""
    events = list({event.number: event for event in record.events(SchedulerEvent)}.values())
    faults = []
    for event in events:
        curve = record.curve_at(event.step)
        rates = record.learning_rate(curve).between(event.step, event.until) if curve else Samples()
        # The parts of a chain are stepped only in their turn, and one that was replaced is not stepped at all.
        has_company = sum(other.optimizer == event.optimizer for other in events) > 1
        if event.until - event.step < _LEAST_UPDATES:
            continue
        if not event.optimizer:
            fault = _detached(event)
        elif not event.calls:
            fault = None if has_company and any(one.calls for one in events) else _never_stepped(event, rates)
        elif event.mode:
            fault = _wrong_direction(record, event, rates) or _too_fast(record, event, rates)
        else:
            fault = _too_slow(record, event, rates) or _too_fast(record, event, rates)
        if fault is not None:
            faults.append((event, fault))
    for event, (what, fix, is_certain) in sorted(faults, key=lambda one: not one[1][2])[:1]:
        message = f"The learning-rate scheduler, {event.kind} at {event.line}, {what}.{record.course_at(event.step)}"
        yield Finding(message, fix, event.step, event.optimizer or event.line, "warning" if is_certain else "note")


def _detached(event: SchedulerEvent) -> Fault | None:
    what = "sets the rate of an optimizer that makes no update, so training goes on without its schedule"
    return (what, "Create the scheduler after the optimizer that trains, and from it.", True) if event.calls else None


def _never_stepped(event: SchedulerEvent, rates: Samples) -> Fault | None:
    is_due = event.epochs >= 3 or event.length >= event.updates / 2 or rates.max() < 0.5 * event.base_rate
    if not (is_due or event.epochs == 0):
        return None
    what = f"was never stepped in {event.updates:,} updates, so the rate stayed at {number(rates.max())}"
    return what, "Call scheduler.step() after each update or each epoch, whichever its schedule counts.", is_due


def _pace(event: SchedulerEvent) -> str:
    epochs = f" and {counted(event.epochs, 'epoch')}" * bool(event.epochs)
    return f"was stepped {counted(event.calls, 'time')} in {event.updates:,} updates{epochs}"


def _too_slow(record: Record, event: SchedulerEvent, rates: Samples) -> Fault | None:
    if event.calls > event.updates / 3 or not len(rates):
        return None
    is_finished = record.trial.status == "completed"
    if rates.values[0] < rates.values[-1] == rates.max() < 0.5 * event.base_rate:
        peak = f"{number(rates.max())} of {number(event.base_rate)}"
        return f"{_pace(event)}, so its warm-up never ended: the rate reached {peak}", _PER_UPDATE, is_finished
    if is_finished and 0.7 < event.length / event.updates < 1.5:
        return f"{_pace(event)}, but its schedule is {event.length:,} calls long", _PER_UPDATE, True
    return None


def _too_fast(record: Record, event: SchedulerEvent, rates: Samples) -> Fault | None:
    if event.calls < event.updates / 2 or event.calls < 3 * event.epochs or not len(rates):
        return None
    is_per_pass = event.calls >= 1.5 * event.updates
    if 0 < 1.5 * event.length <= event.calls:
        what = f"{_pace(event)}, but its schedule is {event.length:,} calls long"
        if is_per_pass:
            return what, _NOT_PER_PASS, True
        return what, _PER_EPOCH, event.length <= 1.5 * event.epochs if event.epochs else 8 * event.length < event.calls
    if is_per_pass and (idle := float(np.mean(rates.values < 0.11 * rates.max()))) > 0.45:
        return f"{_pace(event)}, so the rate was at its end for {percent(idle)} of them", _NOT_PER_PASS, True
    early = rates.values[len(rates) // 3 :].max() / rates.max()
    curve = record.curve_at(event.step)
    if event.epochs > 1 and early < 0.02 and curve and not had_levelled(curve, rates):
        return (
            f"{_pace(event)}, so the rate fell {number(1 / max(early, 1e-6))}-fold or more in a third of the run",
            _PER_EPOCH,
            True,
        )
    return None


def _wrong_direction(record: Record, event: SchedulerEvent, rates: Samples) -> Fault | None:
    """The validation loss kept improving, while the scheduler's metric hardly ever did."""
    progress = progress_of(record)
    losses = progress.validation.values
    if not len(losses) and progress.curve is not None:
        losses = np.array([part.mean() for part in np.array_split(progress.curve.loss.values, min(event.calls, 64))])
    records = int((losses[1:] < 0.99 * np.minimum.accumulate(losses)[:-1]).sum())
    if event.improvements > 2 or records < event.improvements + 2 or not rates.values[-1:].sum() < rates.max():
        return None
    return (
        f'lowers the rate while the run improves: with mode="{event.mode}", its metric was a new best '
        f"{counted(event.improvements, 'time')} in {event.calls} calls, and the loss {counted(records + 1, 'time')}",
        'Use mode="max" for an accuracy, and mode="min" for a loss.',
        bool(len(progress.validation)) or event.improvements == 1,
    )


@rule(order=77, family=base.LOOP, explains=base.NO_PROGRESS, charts=charts.METRIC)
def metric_watched_in_wrong_direction(record: Record) -> Iterator[Finding]:
    """A Keras callback takes the lowest accuracy, or the highest loss, for the best."""
    for event in events_of(record.trial, WatchedMetricEvent):
        right = (
            "min" if re.search("loss|error", event.metric) else "max" if _SCORES.search(event.metric) else event.mode
        )
        if event.mode != right:
            yield Finding(
                f'{event.callback} watches {event.metric} with mode="{event.mode}", so it takes worse for better.',
                f'Give it mode="{right}".',
                event.step,
                event.callback,
                "error",
            )
