"""Weights that were to be loaded, kept or frozen, and were not."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from tensortap.core.format.events.loop import (
    FrozenWeightsEvent,
    LoadEvent,
    OutsideChangeEvent,
    ResumeEvent,
)
from tensortap.trials.analysis.progress import progress_of
from tensortap.trials.analysis.record import Record
from tensortap.trials.analysis.samples import Samples
from tensortap.trials.analysis.stored import events_of
from tensortap.trials.rules import charts, measures
from tensortap.trials.rules.builtin import base
from tensortap.trials.rules.builtin.base import rule
from tensortap.trials.rules.finding import Finding
from tensortap.trials.words import counted, listed, number, percent

#: A change of this share of the weights' size leaves little of what they had learnt.
_WRECKED = 0.5


def _loads(record: Record) -> list[LoadEvent]:
    return list({event.number: event for event in record.events(LoadEvent)}.values())


@rule(
    order=38,
    family=base.LOOP,
    explains=base.NO_PROGRESS | {"overfitting"},
    charts=[measures.LOADED_KEYS, *charts.WEIGHT_NORMS],
)
def checkpoint_not_loaded(record: Record) -> Iterator[Finding]:
    """load_state_dict matched no keys, was given the model's own tensors, or was undone before training."""
    loads = _loads(record)
    for load in loads:
        others = [one for one in loads if one is not load and (one.module, one.step) == (load.module, load.step)]
        call = f"load_state_dict() at {load.line}"
        if load.renamed or 0 < load.total == load.missing:
            if any(one.number > load.number and one.missing < load.missing for one in others):
                continue
            what = (
                f"The checkpoint was not loaded: {call} left {load.missing} of the {load.total} parameters of "
                f"{load.module} as they were, and did not use {counted(load.unexpected, 'key')}."
            )
            what += " It has {} where the model has {}.".format(*load.renamed) if load.renamed else ""
            fix = "Rename the keys to fit the model, and check what load_state_dict() returns when strict=False."
        elif load.missing_statistics and not load.missing:
            what = f"The checkpoint for {call} lacks {load.missing_statistics} of batch norm's running statistics."
            fix = "Save model.state_dict(), which has the buffers, and not only the parameters."
        elif load.own_tensors:
            what = f"The checkpoint was not loaded: {call} was given the model's own tensors, so it changed nothing."
            fix = (
                "state_dict() gives references, which training changes: keep copy.deepcopy(model.state_dict()). "
                "If you filtered a checkpoint's keys, check that any were left."
            )
        elif load.kept < _WRECKED:
            what = f"The weights that {call} loaded into {load.module} were overwritten before the next update."
            fix = "Initialise the model before loading the checkpoint, and afterwards only its new layers."
        else:
            continue
        yield Finding(what, fix, load.step, load.line, "error" if load.renamed else "warning")
        return


@rule(
    order=39,
    family=base.LOOP,
    explains=base.OVERSHOOT | {"pretrained_weights_wrecked"},
    charts=[measures.RESTORED, *charts.UPDATES],
)
def resume_incomplete(record: Record) -> Iterator[Finding]:
    """A run goes on from a checkpoint without its optimizer's state or its schedule. With a new rate, it fine-tunes."""
    for event in record.events(ResumeEvent)[:1]:
        lacks = ["the optimizer's state, which is in the file"] * (event.has_saved_state and not event.is_restored)
        had_moved = event.saved_calls > 0 or event.saved_rate != event.saved_first_rate
        if had_moved and (event.calls == 0 or (event.calls is None and event.rate > 1.5 * event.saved_rate)):
            lacks.append(
                f"the learning-rate scheduler, which starts again: the rate had got to {number(event.saved_rate)}, "
                f"and its schedule begins at {number(event.first_rate)}"
            )
        is_same_run = event.is_restored or math.isclose(event.first_rate, event.saved_first_rate)
        rates = record.learning_rate(curve).between(event.step) if (curve := record.curve_at(event.step)) else Samples()
        if event.is_restored and len(rates) >= 16 and rates.max() <= 1e-3 * event.first_rate:
            yield Finding(
                f"The run resumes at {event.line} with a schedule that has already ended: the learning rate is at most "
                f"{number(rates.max())} from there on, and began at {number(event.first_rate)}.",
                "To train for longer, make the schedule longer, or begin a new one.",
                event.step,
                event.optimizer,
            )
        elif lacks:
            yield Finding(
                f"The run resumes from the weights loaded at {event.line}, but did not restore {'; nor '.join(lacks)}.",
                "Save the state_dict() of the optimizer and of the scheduler, and load both after creating both.",
                event.step,
                event.optimizer,
                "warning" if is_same_run else "note",
            )


@rule(
    order=145,
    family=base.LOOP,
    explains=base.OVERSHOOT | {"overfitting"},
    charts=[measures.MOVED_WEIGHTS, *charts.UPDATES],
)
def pretrained_weights_wrecked(record: Record) -> Iterator[Finding]:
    """The first updates change loaded weights by half their size. A script may also load untrained ones."""
    for load in _loads(record):
        curve = record.curve_at(load.step)
        if not (load.moved >= _WRECKED and load.kept >= _WRECKED) or curve is None:
            continue
        is_part = load.missing > 0 or load.total < len(record.optimizer_at(load.step).parameters)
        first = curve.loss.between(load.step, load.step + load.updates + 1).values
        has_risen = len(first) > 3 and np.median(first[1:]) > 2 * first[0]
        if is_part or has_risen or progress_of(record).went_badly:
            rate = record.learning_rate(curve).between(load.step, load.step + load.updates).max()
            yield Finding(
                f"The pretrained weights that were loaded at {load.line} are destroyed: the first {load.updates} "
                f"updates, at a learning rate of {number(rate)}, changed them by {percent(load.moved)} of their size.",
                "Fine-tune at a rate 10 to 100 times lower, with a warm-up, or train the new head alone first.",
                load.step,
                load.module,
            )
            return


@rule(order=78, family=base.LOOP, explains=base.OVERSHOOT, charts=[measures.OUTSIDE_CHANGE, *charts.WEIGHT_NORMS])
def weights_changed_outside_optimizer(record: Record) -> Iterator[Finding]:
    """Weights change between two updates by far more than an update. Pruning and loading are left alone."""
    events = record.events(OutsideChangeEvent)
    meant = {event.step for event in (*record.optimizers, *events_of(record.trial, LoadEvent))}
    progress = progress_of(record)
    for event in events if len(_loads(record) if record.probes_for(LoadEvent) else ()) < 4 else ():
        is_habit = event.share > 0.15
        is_large = event.change > (1 if is_habit else 5) * event.update and event.change > 1e-3
        if is_large and not event.zeroed and event.step not in meant and not (is_habit and not progress.went_badly):
            often = f" That happens at {percent(event.share)} of the steps." * is_habit
            yield Finding(
                f"Weights change outside the optimizer: just before step {event.step}, {listed(event.parameters)} "
                f"changed by {percent(event.change)} of its size, and an update by {percent(event.update)}.{often}",
                "Look for code that writes to the model between steps: an initialisation inside the loop, or averaged "
                "weights that are copied in for evaluation and not swapped back, or that share the model's tensors.",
                event.step,
                listed(event.parameters),
            )
            return


@rule(order=79, family=base.LOOP, explains={"pretrained_weights_wrecked"}, charts=charts.WEIGHT_NORMS)
def frozen_weights_change(record: Record) -> Iterator[Finding]:
    """Parameters that the script means to freeze are still updated."""
    for event in record.events(FrozenWeightsEvent)[:1]:
        names = listed(event.parameters, event.count)
        if event.how == "attribute":
            why = "requires_grad = False was set on their module, where it is a plain attribute that freezes nothing"
            fix = "Call module.requires_grad_(False), or set requires_grad on each of its parameters."
        else:
            why = "they still have an old gradient, so the optimizer goes on with its momentum and weight decay"
            fix = "Set their .grad to None when you freeze them, or use zero_grad(set_to_none=True)."
        message = f"{counted(event.count, 'parameter')} that should be frozen are updated ({names}): {why}."
        yield Finding(message, fix, event.step, names)
