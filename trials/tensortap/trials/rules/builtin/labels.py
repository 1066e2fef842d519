"""Labels that are all alike, are ignored, say nothing about the inputs, or are among the inputs."""

from __future__ import annotations

import math
from collections.abc import Iterator

from tensortap.core.format.events.data import (
    EvaluationSketchEvent,
    InputSketchEvent,
    LabelSketchEvent,
    TargetSketchEvent,
    TokenSketchEvent,
)
from tensortap.trials.analysis.progress import progress_of
from tensortap.trials.analysis.record import Record
from tensortap.trials.rules import charts, measures
from tensortap.trials.rules.builtin import base
from tensortap.trials.rules.builtin.base import rule
from tensortap.trials.rules.finding import Finding
from tensortap.trials.words import number, percent

#: A dependence of fewer standard deviations than this may be chance.
_CHANCE = 2.3
_LEAST_ROWS = 128
_EFFECTS = base.DAMAGE | {"overfitting", "classes_not_in_training", "labels_carry_no_signal"}


@rule(
    order=45,
    family=base.DATA,
    explains=_EFFECTS | {"end_token_never_a_target"},
    overflow="cause",
    charts=[measures.IGNORED_LABELS, charts.LOSS],
)
def labels_ignored(record: Record) -> Iterator[Finding]:
    """The loss ignores all labels, most rows' labels, or a real class."""
    for target in record.sketches(TargetSketchEvent):
        index = f"ignore_index, {target.ignore_index}"
        fix = "Check that truncation to the maximum length leaves the answers in, and the code that masks the labels."
        if target.ignored > 0.999:
            what = f"Every label is ignored: all equal {index}, so the loss is a mean over nothing."
        elif not target.per_sample and target.empty_rows >= 0.5 and target.is_sole:
            what = f"In {percent(target.empty_rows)} of the rows every label is ignored: all equal {index}."
        elif _is_a_class(record, target):
            what = f"A real class is never learnt: {percent(target.ignored)} of the labels equal {index}."
            fix = "Mark padding with -100, which is no class, and leave ignore_index at that."
        else:
            continue
        yield Finding(what, fix, target.step, target.loss, "error" if target.ignored > 0.999 else "warning")
        return


def _is_a_class(record: Record, target: TargetSketchEvent) -> bool:
    """Padding stands at the ends of rows, and a masked language model ignores most positions."""
    tokens = record.sketch(TokenSketchEvent, target.model)
    is_used = target.ignored > 0.02 if target.per_sample else tokens is not None and 0.05 < tokens.ignored_inside < 0.6
    return is_used and target.ignore_index is not None and 0 <= target.ignore_index < target.outputs


@rule(order=46, family=base.DATA, explains=_EFFECTS, charts=[measures.LABEL_RANGE, charts.LOSS])
def labels_are_one_class(record: Record) -> Iterator[Finding]:
    """Every label of training is the same class. So it is by design where the script builds the scores, as in MoCo."""
    progress = progress_of(record)
    curve = progress.curve
    for target in record.sketches(TargetSketchEvent):
        if curve is None or not target.is_sole or target.rows < _LEAST_ROWS or not target.high >= target.low:
            continue
        if target.kind == "classes":
            is_own_output = math.isclose(curve.chance, math.log(max(target.outputs, 1)))
            is_one = math.floor(target.low) == math.floor(target.high) and is_own_output and not target.ignored > 0
        else:
            has_others = progress.evaluation is not None and progress.evaluation.classes > 1
            is_one = target.kind == "binary" and (target.high < 0.02 or (target.std == 0 and has_others))
        if is_one:
            values = f"is {number(target.low)}" if target.std == 0 else f"is between 0 and {number(target.high)}"
            yield Finding(
                f"Every label has become one class: in {target.rows:,} sampled rows, each {values}. The model learns "
                f"only to name that class.{record.course_at(target.step)}",
                "Check how the labels are made. They must not be scaled with the inputs, as by a division by 255, nor "
                "be put through argmax when they are already class numbers.",
                target.step,
                target.loss,
                "error" if curve.fall > 0.5 else "warning",
            )


@rule(
    order=115,
    family=base.DATA,
    applies_to="phase",
    explains={"overfitting"},
    charts=[measures.CORRELATIONS, charts.LOSS],
)
def feature_leaks_label(record: Record) -> Iterator[Finding]:
    """One column of the inputs tells the label almost exactly and alone, or tells it in training and not outside."""
    for seen in record.sketches(LabelSketchEvent):
        inputs = record.sketch(InputSketchEvent, seen.model)
        if inputs is None or inputs.distinct < _LEAST_ROWS or inputs.features < 3:
            continue
        least = 0.97 if seen.classes and inputs.features > 4 else 0.995
        later = record.sketch(EvaluationSketchEvent, seen.model)
        if later and later.rows >= 100 and later.correlation < seen.correlation - 0.35 and seen.correlation > 0.6:
            beside = f"in training, and of {later.correlation:.2f} in evaluation"
        elif seen.correlation >= 0.99999 or (seen.correlation >= least and seen.runner_up < 0.8):
            beside = f"where the next best has {seen.runner_up:.2f}"
        else:
            continue
        yield Finding(
            f"A feature gives the label away: column {seen.feature} of the inputs, counting from 0, has a "
            f"correlation of {seen.correlation:.3f} with it {beside}.",
            "If that column is the target, or is computed from it, drop it from the features. The scores of this "
            "run will not hold where the outcome is not yet known.",
            seen.step,
            f"{seen.model} input column {seen.feature}",
        )


def _signals(record: Record, finding: Finding) -> charts.Bars:
    seen = record.sketch(LabelSketchEvent, finding.where)
    evaluation = progress_of(record).evaluation
    signals = {
        "Training": seen.signal if seen else math.nan,
        "Evaluation": evaluation.signal if evaluation else math.nan,
    }
    known = sorted((signal, name) for name, signal in signals.items() if not math.isnan(signal))
    return {**{name: signal for signal, name in known}, "What chance can reach": _CHANCE} if known else {}


_SIGNAL = charts.Measures("How well the inputs tell the labels, in standard deviations", _signals)


@rule(
    order=155,
    family=base.DATA,
    explains=base.NO_FLOW | {"overfitting", "dead_units", "saturated_units"},
    explained_by={"learning_rate_too_high", "constant_initialization", "unscaled_inputs", "samples_mix"},
    charts=[measures.CONFLICTING_LABELS, _SIGNAL, charts.LOSS_AND_BASELINE],
)
def labels_carry_no_signal(record: Record) -> Iterator[Finding]:
    """The run went badly, and the labels show no dependence on the inputs."""
    sketches = record.sketches(LabelSketchEvent)
    progress = progress_of(record)
    evaluation = progress.evaluation
    for seen in sketches if progress.went_badly else ():
        inputs = record.sketch(InputSketchEvent, seen.model)
        is_rich = inputs is not None and inputs.bits >= 32
        if is_rich and seen.repeats >= 32 and seen.conflicts > 0.5 * (1 - seen.majority if seen.classes else 1):
            what = f"when a row of training came again, it had another label {percent(seen.conflicts)} of the time"
        elif seen.signal < _CHANCE and seen.rows >= _LEAST_ROWS:
            what = "in training, neither a feature nor a row's nearest neighbour tells its label better than chance"
            what += ", though they do in evaluation" * (evaluation is not None and evaluation.signal > 3 * _CHANCE)
        elif evaluation and evaluation.signal < _CHANCE and seen.signal > 6 * _CHANCE and not progress.has_not_learnt:
            what = (
                "in evaluation, no feature or neighbour tells a row's label better than chance, as they do in training"
            )
        else:
            continue
        yield Finding(
            f"The labels do not seem to belong to the inputs: {what}.{record.course_at(seen.step)}",
            "Check that inputs and labels are shuffled, sorted and split together: use one data set and one loader.",
            seen.step,
            seen.model,
        )
