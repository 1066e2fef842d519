"""An evaluation that does not measure what training did: other data, other labels, or training's own rows."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from tensortap.core.format.events.data import (
    EvaluationSketchEvent,
    InputSketchEvent,
    TargetSketchEvent,
)
from tensortap.trials.analysis.progress import progress_of
from tensortap.trials.analysis.record import CannotRun, Record
from tensortap.trials.rules import charts, measures
from tensortap.trials.rules.builtin import base
from tensortap.trials.rules.builtin.base import rule
from tensortap.trials.rules.finding import Finding
from tensortap.trials.words import number, percent

#: Rows with this much entropy do not repeat by chance.
_UNIQUE_BITS = 48
_MISLEADS = {"overfitting", "labels_carry_no_signal"}


def _evaluations(record: Record) -> list[EvaluationSketchEvent]:
    sketches = record.sketches(EvaluationSketchEvent)
    if not sketches:
        raise CannotRun("The trial has no evaluation of the trained model on 16 rows or more.")
    return [seen for seen in sketches if not seen.same_loader]


def _is_scored(record: Record, seen: EvaluationSketchEvent) -> bool:
    """Whether it is a validation, unlike an agent's rollouts. A classifier's often counts hits, and calls no loss."""
    target = record.sketch(TargetSketchEvent, seen.model)
    return seen.label_std >= 0 or (seen.passes > 1 and target is not None and target.kind != "regression")


@rule(order=123, family=base.DATA, explains=_MISLEADS | {"label_maps_differ"}, charts=[measures.SCALES, charts.LOSS])
def evaluation_data_differs(record: Record) -> Iterator[Finding]:
    """The inputs or the targets of evaluation are on another scale than those of training."""
    evaluations = [seen for seen in _evaluations(record) if seen.label_std >= 0 or seen.from_loader or seen.passes > 1]
    progress = progress_of(record)
    for seen in evaluations if not progress.is_contested else ():
        inputs = record.sketch(InputSketchEvent, seen.model)
        target = record.sketch(TargetSketchEvent, seen.model)
        factor = max(seen.spread, 1 / max(seen.spread, 1e-30))
        is_harmed = seen.label_std >= 0 and progress.lags(seen)
        if inputs and (seen.shift >= 0.6 or factor >= 1.6):
            is_gross = seen.shift >= 4 or max(seen.spread, seen.std / (inputs.std or math.inf)) >= 4
            is_gross |= factor >= 4 and _is_scored(record, seen)
            # Beside a set that matches, another may be meant to differ, as in a test of robustness.
            is_harmed = is_gross or (
                is_harmed and all(one.shift >= 0.6 or one is seen or one.in_training > 0.5 for one in evaluations)
            )
            what = "inputs", seen.mean, seen.std, inputs.mean, inputs.std
        elif target and target.kind == "regression" and is_harmed and _targets_differ(seen, target, record):
            what = "targets", seen.label_mean, seen.label_std, target.mean, target.std
        else:
            continue
        name, *moments = what
        mean, std, own_mean, own_std = map(number, moments)
        yield Finding(
            f"The {name} of evaluation are not scaled as those of training are: they have mean {mean} and standard "
            f"deviation {std}, against {own_mean} and {own_std} in training.",
            "Apply the same preprocessing to both, with the constants that were computed on the training data. If it "
            "is the same, the split has put another kind of data into evaluation.",
            seen.step,
            seen.model,
            "warning" if is_harmed else "note",
        )
        return


def _targets_differ(seen: EvaluationSketchEvent, target: TargetSketchEvent, record: Record) -> bool:
    """A script may also undo the scaling on its predictions, and its validation loss is then good."""
    differ = abs(seen.label_mean - target.mean) > 2 * target.std or not 1 / 3 < seen.label_std / (target.std or 1) < 3
    losses = progress_of(record).validation.values
    return differ and len(losses) > 0 and losses[-1] > 0.5 * max(seen.label_std**2, 0.8 * seen.label_std)


@rule(order=127, family=base.DATA, charts=[measures.CHANGED_EVALUATION, charts.LOSS])
def evaluation_is_augmented(record: Record) -> Iterator[Finding]:
    """A classifier is evaluated on other values each time, for the same indices of its data set."""
    for seen in _evaluations(record):
        inputs = record.sketch(InputSketchEvent, seen.model)
        if seen.changed > 0.9 and seen.classes > 1 and inputs is not None and inputs.is_float:
            yield Finding(
                "The data of evaluation is randomly augmented: the same indices give other inputs in each evaluation, "
                "so its scores are noisy and too low.",
                "Give the validation split a transform of its own. The parts of random_split() share one data set.",
                seen.step,
                seen.model,
            )
            return


@rule(
    order=114,
    family=base.DATA,
    explains=_MISLEADS | {"feature_leaks_label", "evaluation_data_differs"},
    charts=[measures.UNSEEN_CLASSES, charts.LOSS],
)
def classes_not_in_training(record: Record) -> Iterator[Finding]:
    """Evaluation has classes that training has not."""
    for seen in _evaluations(record):
        if seen.unseen_labels >= 0.05 and seen.accuracy >= 0:
            yield Finding(
                f"{percent(seen.unseen_labels)} of the rows of evaluation have a class that is in none of the sampled "
                f"batches of training. The accuracy there is {percent(seen.accuracy)}.",
                "Shuffle or stratify the data before it is split, and number the classes of both parts alike.",
                seen.step,
                seen.model,
            )
            return


@rule(
    order=125,
    family=base.DATA,
    explains=_MISLEADS,
    explained_by={"classes_not_in_training", "batches_sorted_by_label"},
    charts=[measures.RENUMBERED_ACCURACY, charts.LOSS],
)
def label_maps_differ(record: Record) -> Iterator[Finding]:
    """The model separates the classes of evaluation well, but under other numbers."""
    for seen in _evaluations(record):
        is_better = seen.renumbered_accuracy >= max(0.6, seen.accuracy + 0.12, seen.majority + 0.15)
        if is_better and progress_of(record).fall > 0.3:
            yield Finding(
                f"The classes are numbered differently in training and in evaluation: the accuracy there is "
                f"{percent(seen.accuracy)}, and would be {percent(seen.renumbered_accuracy)} with other numbers.",
                "Build one mapping from class names to numbers, on the training data, and use it for every split.",
                seen.step,
                seen.model,
                "error" if seen.renumbered_accuracy >= seen.accuracy + 0.4 else "warning",
            )
            return


@rule(order=126, family=base.DATA, explained_by={"repeated_rows"}, charts=[measures.OVERLAP, charts.LOSS])
def evaluation_rows_in_training(record: Record) -> Iterator[Finding]:
    """Rows of evaluation are also trained on. A script may well measure its training set, beside a clean one."""
    for seen in _evaluations(record):
        inputs = record.sketch(InputSketchEvent, seen.model)
        if inputs is None or not _is_scored(record, seen) or not seen.in_training * seen.rows >= 5:
            continue
        by_chance = 3 * (seen.own_repeats + 3 / seen.rows) * seen.training_rows / seen.rows
        is_unique = inputs.is_float and inputs.bits >= _UNIQUE_BITS
        coverage = _coverage(inputs)
        if seen.in_training < max(0.03, 0.1 * coverage) or not (is_unique or seen.in_training > by_chance):
            continue
        is_only = not seen.clean_batches > 0.1
        is_partial = seen.overlap < 0.75 * coverage or (seen.own_repeats > 0.05 and is_only)
        is_validation = seen.passes > 1 and (seen.from_loader or not record.is_pytorch)
        is_leak = is_partial or (is_only and is_validation)
        if is_leak or is_only:
            yield Finding(
                f"Evaluation overlaps with training: at least {percent(seen.in_training)} of its sampled rows are also "
                "trained on, so its scores are better than they will be on new data.",
                "Split the data first, once, and only then oversample or augment the training part. Check that the "
                "evaluation loader is built from the held-out part.",
                seen.step,
                seen.model,
                "warning" if is_leak else "note",
            )
            return


def _coverage(inputs: InputSketchEvent) -> float:
    """The least share of the training set that the sampled rows hold, by how often they repeat."""
    shares = np.linspace(0.01, 0.99, 99)
    return float(shares[-shares / np.log1p(-shares) >= inputs.distinct / inputs.rows].max(initial=0))
