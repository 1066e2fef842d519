"""A loss that climbs or stays flat, and a validation that is never good. A cause explains any of these."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tensortap.core.format.events.data import LabelSketchEvent
from tensortap.trials.analysis.progress import ENOUGH_STEPS, FEWEST_STEPS, progress_of
from tensortap.trials.analysis.record import CannotRun, Record
from tensortap.trials.rules import charts, measures
from tensortap.trials.rules.builtin import base
from tensortap.trials.rules.builtin.base import rule
from tensortap.trials.rules.builtin.updates import is_warming_up
from tensortap.trials.rules.finding import Finding
from tensortap.trials.words import counted, number, percent

_SLOW = (
    "The loss is still falling, so the likeliest causes are too few steps, a learning rate that is too low, and too "
    "much weight decay or dropout."
)
_STUCK = (
    "The likeliest causes are inputs and labels that do not belong together, a learning rate that is far off, too "
    "much weight decay or dropout, and a model that cannot see what the labels depend on. Try to fit a single batch."
)


@rule(base.LOSSES, order=250, charts=charts.LOSS_AND_RATE, overflow="sign")
def loss_diverges(record: Record) -> Iterator[Finding]:
    """The loss ends far above where it began."""
    for curve in record.require_curves():
        if curve.should_fall and curve.end >= 3 * curve.start and (curve.length >= 20 or curve.ends_non_finite):
            below = np.flatnonzero(curve.smooth <= 2 * curve.start)
            step = int(curve.loss.steps[min(below[-1] + 1, len(curve.loss) - 1) if len(below) else 0])
            # A value function's loss grows with its targets. A classifier that is far worse than chance has no excuse.
            certain = curve.end >= 1000 * curve.start or (curve.end >= 3 * curve.chance and curve.length >= 50)
            yield Finding(
                f"The loss grows from step {step}: {curve.course}.",
                "Lower the learning rate, and check the sign of the loss and of the update.",
                step,
                curve.info.name,
                "warning" if certain else "note",
            )


@rule(
    base.LOSSES,
    order=260,
    is_outcome=True,
    charts=[charts.LOSS_AND_BASELINE, measures.ACCURACY, charts.RunChart.LEARNING_RATE],
    applies_to="phase",
)
def loss_does_not_fall(record: Record) -> Iterator[Finding]:
    """The loss is where it began, or near that of a model that ignores its inputs. Only the latter is a warning."""
    curves = record.require_curves()
    if record.stop < FEWEST_STEPS:
        raise CannotRun(f"The run is too short to tell whether it learns: {counted(record.stop, 'training step')}.")
    progress = progress_of(record)
    for curve in curves:
        is_last = curve is progress.curve
        is_flat = curve.length >= ENOUGH_STEPS // 2 and curve.is_stalled and not curve.began_trained
        guesses = is_last and (progress.has_not_learnt or (progress.went_badly and curve.fall < 0.3))
        # A loss that is still falling may only need time, unless the run is over and its accuracy is poor.
        may_come = curve.is_still_falling and (record.is_live or not progress.is_accuracy_poor)
        # Where the inputs tell only a little about the labels, no model gets far below the baseline.
        may_come |= (labels := record.sketch(LabelSketchEvent)) is not None and 2 < labels.signal < 5
        is_certain = (
            guesses and curve.length >= ENOUGH_STEPS and not (may_come or is_warming_up(record.learning_rate(curve)))
        )
        if (is_flat or guesses) and curve.end < 3 * curve.start:
            baseline = f", and guessing would score {number(progress.baseline)}" * (guesses and progress.baseline > 0)
            yield Finding(
                f"The {'run went badly' if is_certain else 'model is hardly learning'}: {curve.course}{baseline}."
                f"{_accuracy(record) * guesses}",
                _SLOW if curve.is_still_falling else _STUCK,
                curve.first_step,
                curve.info.name,
                "warning" if is_certain else "note",
            )


@rule(base.LOSSES, order=262, is_outcome=True, charts=[charts.LOSS_AND_BASELINE, measures.ACCURACY], applies_to="phase")
def validation_never_good(record: Record) -> Iterator[Finding]:
    """The training loss falls, and evaluation is no better than guessing."""
    record.require_curves()
    progress = progress_of(record)
    curve = progress.curve
    if curve and curve.fall >= 0.3 and progress.went_badly and not progress.has_not_learnt:
        values = progress.validation.values
        best = f" The validation loss was {number(values.min())} at best." if len(values) else ""
        yield Finding(
            f"The run went badly: {curve.course}, but evaluation is no better than guessing.{_accuracy(record)}{best}",
            "The likeliest causes are evaluation data that is prepared or labelled in another way than training's, "
            "training labels that the model can only learn by heart, and too little data.",
            curve.first_step,
            curve.info.name,
            "note" if record.is_live and len(values) < 3 else "warning",
        )


def _accuracy(record: Record) -> str:
    seen = progress_of(record).evaluation
    if seen is None or not seen.accuracy >= 0:
        return ""
    same = " It gives nearly every row the same class." * (seen.commonest_prediction > 0.95)
    return (
        f" The accuracy in evaluation is {percent(seen.accuracy)}, where the commonest of {seen.classes} classes has "
        f"{percent(seen.majority)}.{same}"
    )
