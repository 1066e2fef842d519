"""Targets that the loss does not expect, or that the model's output cannot reach."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from tensortap.core.format.events.data import (
    TargetSketchEvent,
)
from tensortap.trials.analysis.progress import FEWEST_STEPS, baseline_of, progress_of
from tensortap.trials.analysis.record import Record
from tensortap.trials.rules import charts, measures
from tensortap.trials.rules.builtin import base
from tensortap.trials.rules.builtin.base import rule
from tensortap.trials.rules.finding import Finding, Severity
from tensortap.trials.words import number, percent

#: Root mean squares of a regression's targets. Initialisation gives outputs of about 1.
_TINY = 3e-3
_LARGE = 30.0
_HUGE = 1e3
_ALL_EFFECTS = base.OVERSHOOT | {"exploding_gradients", "overfitting", "labels_carry_no_signal"}
_RANGES = {
    "sigmoid": "0 to 1",
    "softmax": "0 to 1",
    "tanh": "-1 to 1",
    "cosine": "-1 to 1",
    "logsoftmax": "0 and below",
}


def _span(target: TargetSketchEvent) -> str:
    return f"from {number(target.low)} to {number(target.high)}"


@rule(
    order=44,
    family=base.DATA,
    explains=_ALL_EFFECTS | {"labels_are_one_class"},
    overflow="cause",
    charts=[measures.TARGET_RANGE, charts.LOSS],
)
def targets_out_of_range(record: Record) -> Iterator[Finding]:
    """A loss that expects probabilities is given other targets. If it stays above 0, they may be masked."""
    is_negative = any(curve.loss.values.min() < 0 for curve in record.curves) or record.incident is not None
    for target in record.sketches(TargetSketchEvent):
        severity: Severity = "error" if is_negative else "warning"
        if target.kind == "binary" and (target.low < -0.01 or target.high > 1.01):
            what = f"run {_span(target)}, outside [0, 1], which is what binary cross entropy expects"
            fix = "Map the targets to 0 and 1: divide a mask of 0 and 255 by 255, and turn labels of -1 into 0."
            severity = "error" if is_negative else "warning" if progress_of(record).went_badly else "note"
        elif target.kind != "distribution":
            continue
        elif target.low < -0.01 < 0.01 < target.high:
            what = f"run {_span(target)}, but it expects probabilities"
            fix = "Apply softmax to the targets, or give the loss class indices as integers."
        elif target.low >= 0 and (target.row_sum > 1.2 or (target.row_sum < 0.8 and target.whole < 1)):
            what = f"add up to {number(target.row_sum)} in each row, but it expects probabilities that add up to 1"
            fix = "For several labels in a row, use binary cross entropy with a sigmoid. Else normalise the targets."
        else:
            continue
        message = f"The targets of the loss {what}.{record.course_at(target.step)}"
        yield Finding(message, fix, target.step, target.loss, severity)
        return


@rule(
    order=72,
    family=base.WIRING,
    explains=_ALL_EFFECTS | {"unscaled_targets"},
    charts=[measures.TARGETS_AND_OUTPUTS, *charts.MODEL_OUTPUT],
)
def output_cannot_reach_targets(record: Record) -> Iterator[Finding]:
    """The model ends in a bounded function, and the targets or the logits need values outside its range."""
    for target in record.sketches(TargetSketchEvent):
        ends = (
            f"The model ends in a {target.activation}, whose range is {_RANGES.get(target.activation, '0 and above')}"
        )
        if target.kind == "regression" and target.out_of_reach >= 0.03:
            yield Finding(
                f"The output cannot reach the targets. {ends}, but {percent(target.out_of_reach)} of the targets lie "
                f"outside that: they run {_span(target)}.{record.course_at(target.step)}",
                f"Remove the last {target.activation}, or scale the targets into its range.",
                target.step,
                target.model,
                "error" if target.out_of_reach >= 0.2 else "warning",
            )
            return
        if target.kind in ("classes", "binary") and target.activation == "cosine":
            yield Finding(
                "Cosine similarities go into the loss as logits, with no temperature. They lie within -1 and 1, so no "
                f"prediction can be sure.{record.course_at(target.step)}",
                "Divide them by a temperature, such as 0.07, or multiply them by a learnt scale.",
                target.step,
                target.model,
            )
            return
        if target.kind in ("classes", "distribution", "binary") and target.activation in ("relu", "tanh"):
            yield Finding(
                f"{ends}, and that goes into the loss as logits. They cannot take the values that a sure "
                f"prediction needs, and get no gradient at the limit.{record.course_at(target.step)}",
                f"Remove the {target.activation} after the last layer.",
                target.step,
                target.model,
            )
            return


@rule(
    order=122,
    family=base.DATA,
    explains=_ALL_EFFECTS,
    charts=[measures.TARGETS_AND_OUTPUTS, *charts.MODEL_OUTPUT],
    overflow="cause",
)
def unscaled_targets(record: Record) -> Iterator[Finding]:
    """A regression's targets are far from a size of 1, and the model does not fit them."""
    for target in record.sketches(TargetSketchEvent):
        size = math.hypot(target.mean, target.std)
        curve = record.curve_at(target.step)
        if target.kind != "regression" or not (size >= _LARGE or 0 < size < _TINY) or curve is None:
            continue
        baseline = baseline_of(target) if baseline_of(target) >= 0 else target.std
        # A loss that is summed over the batch, or scaled, cannot be compared with the targets' spread.
        is_mean = size < _TINY or 0.3 < curve.start / baseline_of(replace(target, std=size)) < 3
        is_unfit = curve.end > (0.5 if size >= _HUGE else 0.9) * baseline if is_mean else curve.fall < 0.5
        is_harmed = curve.ends_non_finite or (is_unfit and curve.length >= FEWEST_STEPS and not curve.contested)
        if is_harmed or size >= _HUGE:
            yield Finding(
                f"The targets are not scaled: they run {_span(target)}, with mean {number(target.mean)} and standard "
                f"deviation {number(target.std)}, where a new model gives about 1.{record.course_at(target.step)}",
                "Standardise the targets, with (y - mean) / std, and undo that on the predictions.",
                target.step,
                target.loss,
                "warning" if is_harmed else "note",
            )
            return
