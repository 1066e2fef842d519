"""Faults that show in the numbers which the script logs: its accuracy, its reward and its loss."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator

import numpy as np

from tensortap.core.format.events.data import LabelSketchEvent
from tensortap.core.harmless import words_of
from tensortap.core.kinds import Kind
from tensortap.core.modes import ModeKeys
from tensortap.core.statistics import Floats
from tensortap.trials.analysis.progress import ENOUGH_STEPS, FEWEST_STEPS, progress_of
from tensortap.trials.analysis.record import CannotRun, Record
from tensortap.trials.analysis.samples import Samples
from tensortap.trials.logged import PREFIX, logged_metrics
from tensortap.trials.rules import charts
from tensortap.trials.rules.builtin import base
from tensortap.trials.rules.builtin.base import rule
from tensortap.trials.rules.builtin.updates import is_warming_up
from tensortap.trials.rules.finding import Finding
from tensortap.trials.rules.rule import need
from tensortap.trials.words import counted, number, percent

METRICS = need("metrics", save_interval=1)
_EVALUATION = "val|valid|validation|eval|evaluation|test|dev"
#: Only a plain accuracy is judged. `disc_acc` or `robust_acc` may be at chance by design.
_PLAIN = rf"{_EVALUATION}|train|training|epoch|step|batch|mean|avg|metrics?|charts|top_?1|sparse|categorical|binary"
_ACCURACY = re.compile(rf"(({_PLAIN})_)*acc(uracy)?1?(_({_PLAIN}|1))*")
_REWARD = re.compile(r"(^|_)(rewards?|rew|returns?)(_|$)")
#: These fall in a healthy run, as both rewards of DPO do, or are no measure of the policy.
_NO_OBJECTIVE = re.compile(
    r"(^|_)(std|var|variance|min|max|len|length|chosen|rejected|kl|non_score|penalty|intrinsic|int|curiosity|bonus"
    r"|norm\w*|loss|error|scale|frac|coef|weight)(_|$)"
)
_LOSS = re.compile(r"(^|_)loss(_|$)")
_FEWEST_REWARDS = 8
_NOT_LOGGED = "The script logs no such metric to a trainer or a tracker."


@rule(METRICS, base.LOSSES, order=263, is_outcome=True, charts=charts.METRIC, applies_to="phase")
def accuracy_at_chance(record: Record) -> Iterator[Finding]:
    """The accuracy that the script logs ends where guessing would."""
    if not (accuracies := _finite(record, _ACCURACY.fullmatch)):
        raise CannotRun(_NOT_LOGGED)
    progress = progress_of(record)
    if record.stop < FEWEST_STEPS or progress.curve is None or progress.is_contested:
        return
    evaluated = {name: one for name, one in accuracies.items() if re.search(_EVALUATION, words_of(name))}
    chance = _chance(record, bool(evaluated))
    if not chance < 0.75:
        raise CannotRun("The accuracy of guessing is not known, or one class is so common that it says little.")
    shares = {name: _as_share(one) for name, one in (evaluated or accuracies).items()}
    name, accuracy = max(shares.items(), key=lambda item: _end(item[1]))
    end = _end(accuracy)
    margin = min(0.1 * (1 - chance), 1.5 * chance)
    if not 0.3 * chance < end < chance + margin:
        return
    smooth = Samples(accuracy.steps[_window(accuracy) - 1 :], _smooth(accuracy.values, _window(accuracy)))
    good = smooth.where(smooth.values > chance + 3 * margin)
    story = f"fell from {percent(good.max())} to" if len(good) else "ends at"
    message = f"The script's {name} {story} {percent(end)}, and guessing would score {percent(chance)}."
    fix = (
        "Check that inputs and labels belong together, that evaluation prepares and numbers them as training does, "
        "and that the learning rate is not far off."
    )
    if progress.accuracy_gain > 0.5 and progress.evaluation is not None:
        message += f" Yet the model's own outputs are right for {percent(progress.evaluation.accuracy)} of the rows."
        fix = "Check how the metric is computed: the axis of argmax, the shapes that are compared, and the labels."
    is_early = record.is_live or accuracy.steps[-1] < max(ENOUGH_STEPS, record.stop // 2) - 1
    is_certain = not (is_early or is_warming_up(record.learning_rate(progress.curve)))
    step = int(good.steps[-1] if len(good) else accuracy.steps[0])
    yield Finding(message, fix, step, PREFIX + name, "warning" if is_certain else "note")


@rule(METRICS, order=264, is_outcome=True, charts=charts.METRIC, applies_to="phase")
def reward_collapses(record: Record) -> Iterator[Finding]:
    """A reward loses most of what it had reached, far beyond its noise, and stays there."""
    if not (rewards := _finite(record, lambda words: _REWARD.search(words) and not _NO_OBJECTIVE.search(words))):
        raise CannotRun(_NOT_LOGGED)
    for name, reward in rewards.items():
        if len(reward) < _FEWEST_REWARDS:
            continue
        window = max(2, len(reward) // 10)
        smooth = _smooth(reward.values, window)
        top = int(smooth.argmax())
        peak = float(smooth[top])
        end = float(smooth[-1])
        # The median leaves out the collapse itself. The mean is for rewards that are mostly equal.
        jumps = np.abs(np.diff(reward.values))
        error = max(np.median(jumps), 0.5 * jumps.mean()) / math.sqrt(window)
        gain = peak - float(smooth[: top + 1].min())
        needed = max(0.65 * gain, 0.4 * max(abs(peak), abs(end)), 7 * error)
        has_recovered = reward.values[-max(1, window // 3) :].mean() > (peak + end) / 2
        if peak - end > needed and not has_recovered:
            fell = np.flatnonzero(smooth > (peak + end) / 2)[-1] + (window + 1) // 2
            step = int(reward.steps[fell])
            yield Finding(
                f"The reward collapsed: {name} reached {number(peak)} near step {reward.steps[top + window // 2]}, "
                f"fell from step {step}, and ended at {number(end)}. These are means of {window} values.",
                "Go back to a checkpoint from before the fall. Lower the learning rate or limit the size of the "
                "policy's updates, and check its entropy and whether the reward or the environment changed there.",
                step,
                PREFIX + name,
            )
            return


@rule(METRICS, base.LOSSES, order=271, explained_by={"non_finite"}, charts=charts.METRIC, applies_to="phase")
def logs_hide_non_finite_loss(record: Record) -> Iterator[Finding]:
    """Hugging Face's Trainer leaves NaN and infinite losses out of what it logs."""
    trainer = record.trial.metadata.get("trainer")
    if not (isinstance(trainer, dict) and trainer.get("logging_nan_inf_filter")):
        return
    metrics = logged_metrics(record.trial)
    for mode, names in ((ModeKeys.TRAIN, ("loss", "train_loss")), (ModeKeys.EVAL, ("eval_loss",))):
        bad = _non_finite_steps(record, mode)
        logged = [name for name in names if name in metrics and np.isfinite(metrics[name].values).all()]
        if bad and logged:
            kind = "training step" if mode is ModeKeys.TRAIN else "evaluation step"
            yield Finding(
                f"The Trainer's logs hide that the loss was NaN or infinite in {counted(len(bad), kind)}, from step "
                f"{bad[0]}, yet every logged {logged[0]} is finite. The last is "
                f"{number(metrics[logged[0]].values[-1])}.",
                "Set logging_nan_inf_filter=False in TrainingArguments to see it. Look for batches with bad values, "
                "or in which every label is ignored.",
                bad[0] if mode is ModeKeys.TRAIN else None,
                PREFIX + logged[0],
            )
            return


@rule(METRICS, order=272, explained_by={"non_finite"}, charts=charts.METRIC, applies_to="phase")
def logged_loss_not_finite(record: Record) -> Iterator[Finding]:
    """A loss that the script logs ends as NaN or infinity, though training stayed finite."""
    for name, loss in () if record.incident else logged_metrics(record.trial).items():
        is_bad = ~np.isfinite(loss.values)
        if _LOSS.search(words_of(name)) and "best" not in name and len(loss) and is_bad[-3:].all():
            step = int(loss.lasting(is_bad).steps[0])
            yield Finding(
                f"The script logs {name} as {loss.values[-1]} from step {step}, though no training step was seen to "
                "give such a loss.",
                "Check the data that it is measured on for NaN, and for a mean over no rows.",
                step,
                PREFIX + name,
            )
            return


def _finite(record: Record, matches: Callable[[str], object]) -> dict[str, Samples]:
    """The finite values of the metrics whose names match, up to the first NaN of training."""
    metrics = {name: one for name, one in logged_metrics(record.trial).items() if matches(words_of(name))}
    found = {name: one.where(np.isfinite(one.values)).between(0, record.stop) for name, one in metrics.items()}
    return {name: one for name, one in found.items() if len(one)}


def _chance(record: Record, in_evaluation: bool) -> float:
    """The accuracy of always naming the commonest class. NaN if the classes are not known."""
    progress = progress_of(record)
    if in_evaluation and (seen := progress.evaluation) is not None and seen.accuracy >= 0 and seen.majority > 0:
        return seen.majority
    if (labels := record.sketch(LabelSketchEvent)) is not None and labels.classes > 1:
        return labels.majority
    return math.exp(-progress.curve.chance) if progress.curve else math.nan


def _as_share(accuracy: Samples) -> Samples:
    return Samples(accuracy.steps, accuracy.values / 100) if accuracy.max() > 1 else accuracy


def _window(samples: Samples) -> int:
    return max(1, len(samples) // 10)


def _end(samples: Samples) -> float:
    return float(samples.values[-_window(samples) :].mean())


def _smooth(values: Floats, window: int) -> Floats:
    """The mean of each `window` values in a row."""
    sums = np.cumsum(np.append(0.0, values))
    means: Floats = (sums[window:] - sums[:-window]) / window
    return means


def _non_finite_steps(record: Record, mode: ModeKeys) -> list[int]:
    """The steps at which the loss that is trained on was not finite, also after the first NaN."""
    losses = record.of_kind(Kind.LOSS)
    steps: set[int] = set()
    for info in [info for info in losses if info.objective] or losses:
        tensor = record.trial.tensor(info.name)
        if tensor.has_statistic("mean"):
            saved, values = tensor.series("mean", mode)
            steps.update(saved[~np.isfinite(values)].tolist())
    return sorted(steps)
