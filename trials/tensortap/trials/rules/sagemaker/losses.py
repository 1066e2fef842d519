"""Rules about the course of the loss. They compare means of many steps, against the noise of those steps."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tensortap.core.errors import ConfigError
from tensortap.core.kinds import Kind
from tensortap.core.modes import ModeKeys
from tensortap.core.statistics import Floats
from tensortap.trials.analysis.evaluations import passes_of
from tensortap.trials.analysis.record import record_of
from tensortap.trials.boosting import first_loss, is_boosting
from tensortap.trials.reader.timeline import Ints
from tensortap.trials.rules import charts
from tensortap.trials.rules.finding import Finding
from tensortap.trials.rules.rule import CannotRun, Need
from tensortap.trials.rules.sagemaker.base import ALL_LOSSES, LOSSES, BuiltIn, Selector
from tensortap.trials.rules.sagemaker.parameters import Count, Flag, Mode, Patterns, Size, Step
from tensortap.trials.rules.sagemaker.run import RuleData, StepValues
from tensortap.trials.rules.sagemaker.tensors import Selecting
from tensortap.trials.words import number, percent

#: While a job runs, a loss has these many times `num_steps` to begin falling.
_WINDOWS_TO_BEGIN = 10
#: A model that cannot learn still loses about this much at first, as it finds the mean of its targets.
_SETTLES = 1.1
#: `patience_train` counts stretches of these many steps.
_STRETCH = 100
_REGULARISE = "Stop at the best validation loss, or regularise: more data, weight decay, dropout or a smaller model."


def _objectives(run: RuleData) -> list[str]:
    """Two losses that are trained at the same time, as a GAN's are, need not fall."""
    names = run.require(run.objectives, "mean", "loss")
    steps = np.concatenate([run.series(name, "mean").steps for name in names])
    if len(np.unique(steps)) < 0.95 * len(steps) and not is_boosting(record_of(run.trial)):
        raise CannotRun(f"{' and '.join(names)} are trained against each other, so neither need fall.")
    return names


def _noise(values: Floats) -> float:
    return float(np.diff(values).std() / np.sqrt(2)) if len(values) > 2 else 0.0


def _blocks(loss: StepValues, size: int) -> StepValues:
    """The means of whole blocks, each by its first step."""
    count = len(loss.steps) // size
    return StepValues(loss.steps[: count * size : size], loss.values[: count * size].reshape(count, size).mean(axis=1))


def has_levelled_off(run: RuleData) -> bool:
    """Whether the last half of a run of some length has brought nothing."""
    loss = run.series(run.objectives[0], "mean") if run.objectives else None
    if loss is None or len(loss.steps) < 5 * _STRETCH or run.is_warming_up:
        return False
    means = _blocks(loss, len(loss.steps) // 4).values
    return bool(means[-1] > means[1] - 0.02 * abs(means[1]))


@dataclass(eq=False)
class LossNotDecreasing(Selecting):
    charts = charts.LOSS_AND_RATE

    use_losses_collection: Flag = True
    num_steps: Count = 10
    diff_percent: Size = 0.1
    increase_threshold_percent: Size = 5.0
    mode: Mode = ModeKeys.GLOBAL

    def data(self) -> Iterator[Need]:
        if not (self.use_losses_collection or self.selector()):
            raise ConfigError(
                "LossNotDecreasing has nothing to check. Give tensor_regex, or use the losses collection."
            )
        evaluates = self.mode is ModeKeys.EVAL
        yield ALL_LOSSES if evaluates else LOSSES
        if selector := self.selector():
            every = {"save_interval": 1, "eval.save_interval": 1 if evaluates else "off"}
            yield from selector.needs(reductions=["mean"], **every)

    def faults(self, run: RuleData) -> Iterator[Finding]:
        selector = self.selector()
        trains = self.mode in (ModeKeys.TRAIN, ModeKeys.GLOBAL)
        names = selector.names(run) if selector else []
        if self.use_losses_collection and not any(run.trial.tensor(name).info.kind is Kind.LOSS for name in names):
            names += _objectives(run) if trains else [info.name for info in run.of_kind(Kind.LOSS)]
        losses = {
            name: run.series(name, "mean") if trains else StepValues(*run.trial.tensor(name).series("mean", self.mode))
            for name in names
        }
        losses = {name: loss for name, loss in losses.items() if len(loss.steps) >= 2 * self.num_steps}
        if not losses:
            raise CannotRun(f"It needs a loss at {2 * self.num_steps} steps, twice num_steps, and the trial has fewer.")
        for name, loss in losses.items():
            if fault := self._broke(loss) or self._rose(loss) or self._never_fell(run, loss):
                fix = "Check the learning rate, the labels, and that the optimizer holds the model's parameters."
                yield Finding(f"{name} {fault[1]}.", fix, fault[0] if trains else None, name)

    def _broke(self, loss: StepValues) -> tuple[int, str] | None:
        finite = np.isfinite(loss.values)
        if finite[-self.num_steps :].any():
            return None
        step = int(loss.steps[np.flatnonzero(finite).max(initial=-1) + 1])
        return step, f"is not finite from step {step}"

    def _never_fell(self, run: RuleData, loss: StepValues) -> tuple[int, str] | None:
        values = loss.values[np.isfinite(loss.values)]
        if run.is_live and len(values) < _WINDOWS_TO_BEGIN * self.num_steps:
            return None
        last = values[-max(self.num_steps, len(values) // 3) :]
        end = last.mean()
        noise = _noise(last)
        starts = [values[:1], values[: self.num_steps], values[: len(last)]]
        if starts[1].mean() > values[0] + 4 * noise:  # coming down from a blow-up is no progress
            starts = starts[:1]
        elif (
            0 < max(values[:2].mean(), starts[1].mean()) < _SETTLES * end
            and len(values) >= _WINDOWS_TO_BEGIN * self.num_steps
        ):
            starts = [values[len(values) // 10 : len(values) // 10 + len(last)]]
        for start in starts:
            doubt = 3 * noise * np.sqrt(1 / len(start) + 1 / len(last))
            if start.mean() - end > abs(start.mean()) * self.diff_percent / 100 + doubt:
                return None
        if run.is_warming_up:
            raise CannotRun("The loss has not fallen, but the learning rate is still warming up.")
        return int(loss.steps[0]), (
            f"went from {number(starts[-1].mean())} to {number(end)} by step {loss.steps[-1]}, which is no fall of "
            f"{self.diff_percent:g}% beyond its noise"
        )

    def _rose(self, loss: StepValues) -> tuple[int, str] | None:
        """Finds where the loss rose for three windows in a row, by half of all that it had fallen."""
        loss = loss.where(np.isfinite(loss.values))
        size = max(self.num_steps, len(loss.steps) // 30)
        steps, means = _blocks(loss, size)
        for row in range(1, len(means) - 2):
            best = means[:row].min()
            now = means[row : row + 3].min()
            doubt = 5 * _noise(loss.values[: row * size]) / np.sqrt(size)
            allowed = max(abs(best) * self.increase_threshold_percent / 100, (loss.values[0] - best) / 2)
            if now - best > allowed + doubt:
                return int(steps[row]), f"rose from {number(best)} to {number(now)} at step {steps[row]}, and stayed up"
        return None


@dataclass(frozen=True)
class _Curves:
    """The validation and training losses, side by side.

    Attributes:
        validation: The mean of each whole pass of evaluation, by the number of TRAIN steps before it.
        training: The training loss just before each of those passes.
    """

    name: str
    loss: StepValues
    validation: StepValues
    training: Floats

    @property
    def scale(self) -> float:
        """About the validation loss of an untrained model."""
        first = abs(float(self.validation.values[0]))
        start = abs(float(self.loss.values[:3].mean()))
        return max(first, start)


def _boosting_curves(run: RuleData) -> _Curves:
    """A round evaluates every set. `training` is NaN if the training set is not among them."""
    trained, held_out = (first_loss(record_of(run.trial), is_training) for is_training in (True, False))
    if held_out is None:
        raise CannotRun("The model has no loss of an evaluation set besides the training set. Give it one.")
    validation = run.series(held_out.name, "mean")
    loss = run.series(trained.name, "mean") if trained else validation
    return _Curves(held_out.name, loss, validation, loss.at(validation.steps) * (1 if trained else np.nan))


def _curves(run: RuleData, names: list[str]) -> _Curves:
    if is_boosting(record_of(run.trial)):
        return _boosting_curves(run)
    trained = next((name for name in names if len(run.series(name, "mean").steps)), None) or _objectives(run)[0]
    loss = run.series(trained, "mean")
    candidates = names or [trained, *(info.name for info in run.of_kind(Kind.LOSS))]
    name = next((name for name in candidates if run.trial.tensor(name).steps(ModeKeys.EVAL)), trained)
    when, _, means, lengths = passes_of(run.trial.tensor(name))
    passes = StepValues(when, means)
    if len(when):  # a pass of another length is over other data, or is still under way
        usual = np.sort(lengths)[len(lengths) // 2]
        passes = passes.where((lengths == usual) & np.isfinite(passes.values))
    ends = np.searchsorted(loss.steps, passes.steps).clip(1)
    return _Curves(name, loss, passes, np.array([loss.values[max(end - 20, 0) : end].mean() for end in ends]))


def _rises(curves: _Curves, share: float, least: float) -> tuple[Floats, Floats]:
    """The best validation loss up to each pass, and how far the pass is above it beyond what must be allowed.

    A good classifier's loss creeps up as it grows sure of itself, which is little beside what training has won.
    """
    values = curves.validation.values
    best = np.minimum.accumulate(values)
    wobble = float(np.median(np.abs(np.diff(values, 2)))) if len(values) > 4 else 0.0
    allowed = np.maximum(np.maximum(share * np.abs(best), least), max(0.1 * curves.scale, 3 * wobble))
    return best, values - best - allowed


@dataclass(eq=False)
class Overfit(BuiltIn):
    tensor_regex: Patterns = ()
    start_step: Step = 0
    patience: Step = 1
    ratio_threshold: Size = 0.1

    def data(self) -> Iterator[Need]:
        yield ALL_LOSSES
        if self.tensor_regex:
            every = {"save_interval": 1, "eval.save_interval": 1}
            yield from Selector((), self.tensor_regex).needs(reductions=["mean"], **every)

    def faults(self, run: RuleData) -> Iterator[Finding]:
        curves = _curves(run, run.selected(self.tensor_regex) if self.tensor_regex else [])
        steps, validation = curves.validation
        training = curves.training
        if (steps >= self.start_step).sum() < max(self.patience + 1, 2):
            raise CannotRun(
                f"It needs a loss from {max(self.patience + 1, 2)} passes of evaluation, and the trial has "
                f"{(steps >= self.start_step).sum()}. Evaluation is seen when it calls a loss function."
            )
        if np.isnan(training).all():
            raise CannotRun(
                "It needs the training loss too. With boosting, add the training set to the evaluation sets."
            )
        best, excess = _rises(curves, self.ratio_threshold, 0.0)
        start = curves.loss.values[:3].mean()
        gaps = (validation - training) / np.abs(training)
        # Or the data is learnt by heart, and validation never gained anything.
        never_gained = (training < 0.3 * start) & (best > 0.85 * curves.scale) & (validation[0] < 3 * start)
        holds = (gaps > self.ratio_threshold) & (steps >= self.start_step) & ((excess > 0) | never_gained)
        for row in range(self.patience, len(steps)):
            if (
                holds[row - self.patience : row + 1].all()
                and training[row] < 1.1 * training[: row + 1].min() + 0.05 * start
            ):
                yield Finding(
                    f"The validation loss is {number(validation[row])} at step {steps[row]}, after a best of "
                    f"{number(best[row])}, and {percent(gaps[row])} above the training loss of "
                    f"{number(training[row])}.",
                    _REGULARISE,
                    steps[row - self.patience],
                    curves.name,
                )
                return


@dataclass(eq=False)
class Overtraining(BuiltIn):
    patience_train: Count = 5
    patience_validation: Count = 10
    delta: Size = 0.01

    def data(self) -> Iterator[Need]:
        yield ALL_LOSSES

    def faults(self, run: RuleData) -> Iterator[Finding]:
        curves = _curves(run, [])
        if len(curves.loss.steps) < _STRETCH and len(curves.validation.steps) <= self.patience_validation:
            raise CannotRun(f"It needs {_STRETCH} training steps, or over {self.patience_validation} evaluations.")
        steps, values = curves.validation
        waits = self._waits(curves.validation.values)
        best, excess = _rises(curves, 0.0, self.delta) if len(steps) else (values, values)
        worse = (excess > 0) & np.concatenate([[False], excess[:-1] > 0])[: len(steps)]
        for row in np.flatnonzero((waits >= self.patience_validation) & worse)[:1]:
            message = (
                f"The validation loss has set no new low in the {waits[row]} evaluations up to step {steps[row]}, and "
                f"has risen from {number(best[row])} to {number(values[row])}."
            )
            yield Finding(message, _REGULARISE, steps[row - waits[row]], curves.name)
            return
        # Any run ends on a plateau. It is a waste once it is most of the run, and validation gains nothing either.
        stretches = _blocks(curves.loss, _STRETCH)
        luck = 4 * _noise(curves.loss.values[-_STRETCH:]) / np.sqrt(_STRETCH)
        low = np.nanmin(stretches.values, initial=np.inf)
        at_the_low = np.flatnonzero(stretches.values <= low + min(self.delta, 0.1 * abs(low)) + luck)
        idle = len(stretches.steps) - 1 - int(at_the_low[0]) if len(at_the_low) else 0
        if idle >= max(self.patience_train, 0.75 * len(stretches.steps)):
            step = stretches.steps[-idle]
            if not len(steps) or steps[-1 - waits[-1]] <= step + _STRETCH:
                message = f"The training loss has set no new low by {self.delta:g} in {idle * _STRETCH:,} steps."
                yield Finding(message, "Stop earlier, or lower the learning rate.", step, curves.name)

    def _waits(self, values: Floats) -> Ints:
        """For each value, how many have passed since one fell by `delta`, or by a tenth if that is less."""
        waits = np.zeros(len(values), np.int64)
        low = np.inf
        for row, value in enumerate(values):
            if not row or value < low - min(self.delta, 0.1 * abs(low)):
                low = value
            else:
                waits[row] = waits[row - 1] + 1
        return waits
