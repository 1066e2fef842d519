"""Gradients that are clipped at the wrong moment, or used while they carry a loss scale."""

from __future__ import annotations

import math
from collections.abc import Iterator

from tensortap.core.format.events.loop import (
    ClippingEvent,
    ScaledUpdateEvent,
)
from tensortap.core.kinds import GRADIENT_NORM
from tensortap.trials.analysis.record import Record
from tensortap.trials.rules import charts, measures
from tensortap.trials.rules.builtin import base
from tensortap.trials.rules.builtin.base import rule
from tensortap.trials.rules.builtin.updates import ADAPTIVE
from tensortap.trials.rules.finding import Finding, Severity
from tensortap.trials.words import number

#: For each wrong moment: what happens, what to do, and how bad it is.
_MOMENTS: dict[str, tuple[str, str, Severity]] = {
    "scaled": (
        "while they still carry the loss scale of {scale}, so the real limit is {real} and the updates are tiny",
        "Call scaler.unscale_(optimizer) before clipping.",
        "error",
    ),
    "idle": (
        "before backward() or after step(), so no update is ever clipped",
        "Clip between backward() and optimizer.step().",
        "warning",
    ),
    "nothing": (
        "for no parameters at all: the generator that it is given has been used up",
        "Pass model.parameters() anew each time, or make a list of them.",
        "warning",
    ),
    "accumulating": (
        "between the backward passes of one update, so that earlier batches count for less",
        "Clip once, just before optimizer.step().",
        "note",
    ),
}


@rule(
    order=35,
    family=base.LOOP,
    explains=base.OVERSHOOT,
    charts=[measures.CLIPPING, *charts.GRADIENT_NORMS],
    overflow="cause",
)
def clipping_misplaced(record: Record) -> Iterator[Finding]:
    """Clipping comes before unscale_, outside backward and step, or has a limit that stops plain SGD."""
    for event in record.events(ClippingEvent):
        clipped = f"Gradients are clipped to {number(event.limit)} at {event.line}"
        if event.moment in _MOMENTS:
            what, fix, severity = _MOMENTS[event.moment]
            what = what.format(scale=number(event.scale), real=number(event.limit / (event.scale or math.nan)))
            yield Finding(f"{clipped} {what}.{record.course_at(event.step)}", fix, event.step, event.line, severity)
        elif GRADIENT_NORM.name in record.trial.tensor_names() and record.fall_at(event.step) < 0.5:
            usual = record.scalars(GRADIENT_NORM.name).median()
            if event.limit < 0.02 * usual and not ADAPTIVE.search(record.optimizer_at(event.step).kind):
                yield Finding(
                    f"{clipped}, and their norm is usually {number(usual)}, so every update is "
                    f"{number(usual / max(event.limit, 1e-30))} times smaller.{record.course_at(event.step)}",
                    "Raise the limit to about the usual norm.",
                    event.step,
                    event.line,
                )


@rule(
    order=36,
    family=base.LOOP,
    explains=base.OVERSHOOT | {"exploding_gradients"},
    overflow="cause",
    charts=[measures.LOSS_SCALE, charts.LOSS],
)
def update_not_unscaled(record: Record) -> Iterator[Finding]:
    """The optimizer steps on gradients that still carry a GradScaler's scale."""
    for event in record.events(ScaledUpdateEvent):
        yield Finding(
            f"{event.optimizer} updates with gradients that still carry the loss scale of {number(event.scale)}, and "
            f"does not skip a step that overflows.{record.course_at(event.step)}",
            "Call scaler.step(optimizer) and scaler.update() instead of optimizer.step().",
            event.step,
            event.optimizer,
            "error",
        )
