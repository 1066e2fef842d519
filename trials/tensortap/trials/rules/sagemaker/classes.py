"""Rules about a classifier's labels and predictions, which are the arguments of its loss function."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensortap.core.boosting import BOOSTER
from tensortap.core.kinds import Kind
from tensortap.core.modes import ModeKeys
from tensortap.trials.reader.timeline import Ints
from tensortap.trials.rules.finding import Finding
from tensortap.trials.rules.rule import CannotRun, Need
from tensortap.trials.rules.sagemaker.base import LOSSES, BuiltIn, Selector
from tensortap.trials.rules.sagemaker.losses import has_levelled_off
from tensortap.trials.rules.sagemaker.parameters import (
    Count,
    Flag,
    Labels,
    OptionalCount,
    Predictions,
    Ratio,
    Share,
    Text,
)
from tensortap.trials.rules.sagemaker.run import RuleData
from tensortap.trials.words import percent

_FEWEST_OF_A_CLASS = 5
_FEWEST_STEPS = 20
_MOST_BATCHES = 1000
_CONFUSION_SAMPLES = 2000


def _needs(labels: Selector, predictions: Selector) -> Iterator[Need]:
    """Predictions can be large, so they thin out as the run grows."""
    yield LOSSES
    yield from labels.needs(save_interval=1, end_step=512)
    for selector in (labels, predictions):
        yield from selector.needs(save_interval=1, end_step=128)
        yield from selector.needs(save_interval=4, end_step=1024)
        yield from selector.needs(save_interval=64, **{"eval.save_interval": 1})


def _name(run: RuleData, selector: Selector, kind: Kind) -> str:
    names = selector.names(run) if selector else [info.name for info in run.of_kind(kind)]
    if not (names := [name for name in names if run.trial.tensor(name).has_values]):
        raise CannotRun(f"The trial has no {kind.value}s. They are seen when the script calls a known loss function.")
    return names[0]


def _classes(labels: NDArray[Any], name: str) -> Ints:
    if labels.ndim == 2 and labels.shape[1] > 1 and labels.dtype.kind == "f":
        if labels.min() >= 0 and np.allclose(labels.sum(axis=1), 1, atol=0.01):
            return np.asarray(labels.argmax(axis=1), np.int64)
    elif labels.dtype.kind != "f" or (labels == np.round(labels)).all():
        return labels.astype(np.int64)
    raise CannotRun(f"{name} does not hold one class for each sample. This rule is for classifiers.")


def _predicted(scores: NDArray[Any], labels: Ints, are_logits: bool, argmax: bool) -> Ints:
    if scores.size == labels.size and not argmax:
        if scores.dtype.kind != "f" or (not are_logits and (scores == np.round(scores)).all()):
            return scores.astype(np.int64)
        is_probability = not are_logits and scores.min() >= 0 and scores.max() <= 1
        return (scores > (0.5 if is_probability else 0)).astype(np.int64)
    for axis in (1, scores.ndim - 1):
        if axis < scores.ndim and scores.size == labels.size * scores.shape[axis]:
            return np.asarray(scores.argmax(axis=axis), np.int64)
    raise CannotRun(f"Predictions of shape {scores.shape} do not go with labels of shape {labels.shape}.")


def _outcomes(run: RuleData, labels: str, predictions: str, samples: int, argmax: bool = False) -> tuple[Ints, Ints]:
    """The labels and predicted classes of the model as it is now: from evaluation, or else from late in training."""
    tensor = run.trial.tensor(labels)
    trained = run.trial.step_count(run.mode)
    if trained < _FEWEST_STEPS or run.is_warming_up:
        raise CannotRun(f"Predictions are judged after the warm-up, and after {_FEWEST_STEPS} training steps or more.")
    evaluated = np.array(tensor.steps(ModeKeys.EVAL), np.int64)
    before = run.steps_before(evaluated)
    mode = run.mode
    first = trained * 3 // 4
    if len(before) and before[-1] >= first:
        mode = ModeKeys.EVAL
        first = int(evaluated[before == before[-1]][0])
    elif tensor.info.model == BOOSTER:  # each round predicts the same rows
        first = tensor.steps(mode)[-1]
    are_logits = "logits" in tensor.info.layer_type.lower()
    pairs = [np.empty((2, 0), np.int64)]
    count = 0
    for step, scores in run.values(predictions, mode, first):
        truth = _classes(tensor.value(step, mode), labels)
        pair = np.stack([truth.ravel(), _predicted(scores, truth, are_logits, argmax).ravel()])
        pairs.append(pair[:, pair[0] >= 0])  # a negative label marks a position to ignore
        if (count := count + pairs[-1].shape[1]) >= samples and mode is not ModeKeys.EVAL:
            break
    if not count:
        raise CannotRun("The trial has no predictions from evaluation or from the last quarter of training.")
    truth, predicted = np.concatenate(pairs, axis=1)
    return truth, predicted


def _by_class(truth: Ints, predicted: Ints) -> Iterator[tuple[int, Ints]]:
    for label in np.unique(truth).tolist():
        if len(given := predicted[truth == label]) >= _FEWEST_OF_A_CLASS:
            yield label, given


def _exceeds(share: float, limit: float, count: int) -> bool:
    """Whether a share is over the limit by more than chance explains in `count` samples, or is 1."""
    return share > limit and share >= min(limit + 2.5 * math.sqrt(limit * (1 - limit) / count), 1)


@dataclass(eq=False)
class ClassImbalance(BuiltIn):
    threshold_imbalance: Ratio = 10.0
    threshold_misprediction: Share = 0.7
    samples: Count = 500
    argmax: Flag = False
    labels_regex: Labels = ()
    predictions_regex: Predictions = ()

    def data(self) -> Iterator[Need]:
        return _needs(*self._selectors())

    def _selectors(self) -> tuple[Selector, Selector]:
        return Selector([Kind.LABEL], self.labels_regex), Selector([Kind.PREDICTION], self.predictions_regex)

    def faults(self, run: RuleData) -> Iterator[Finding]:
        of_labels, of_predictions = self._selectors()
        name = _name(run, of_labels, Kind.LABEL)
        count = 1 if run.trial.tensor(name).info.model == BOOSTER else _MOST_BATCHES
        batches = zip(range(count), run.values(name), strict=False)
        labels = np.concatenate([np.empty(0, np.int64), *(_classes(x, name).ravel() for _, (_, x) in batches)])
        classes, counts = np.unique(labels[labels >= 0], return_counts=True)
        if counts.sum() < self.samples:
            raise CannotRun(f"It needs {self.samples} labels of training steps, and the trial has {counts.sum()}.")
        most = counts.max()
        fewest = counts.min()
        if most - 2 * math.sqrt(most) > self.threshold_imbalance * (fewest + 2 * math.sqrt(fewest)):
            yield Finding(
                f"Of {counts.sum():,} labels, {most:,} are of class {classes[counts.argmax()]} and {fewest:,} of class "
                f"{classes[counts.argmin()]}: over {self.threshold_imbalance:g} to 1.",
                "Resample the data, or weight the classes in the loss.",
                where=name,
            )
        elif not run.is_live or has_levelled_off(run):  # any model mispredicts until it has been trained
            predictions = _name(run, of_predictions, Kind.PREDICTION)
            for label, given in _by_class(*_outcomes(run, name, predictions, self.samples, self.argmax)):
                if _exceeds(wrong := float((given != label).mean()), self.threshold_misprediction, len(given)):
                    message = f"{percent(wrong)} of the last {len(given)} samples of class {label} are mispredicted."
                    yield Finding(message, "Check that class's labels, or weight it.", where=f"class {label}")


@dataclass(eq=False)
class Confusion(BuiltIn):
    category_no: OptionalCount = None
    labels: Text = "labels"
    predictions: Text = "predictions"
    labels_collection: Text = "labels"
    predictions_collection: Text = "predictions"
    min_diag: Share = 0.9
    max_off_diag: Share = 0.1

    def data(self) -> Iterator[Need]:
        return _needs(self._selector(Kind.LABEL), self._selector(Kind.PREDICTION))

    def _selector(self, kind: Kind) -> Selector:
        default = f"{kind.value}s"
        tensor = getattr(self, default)
        collection = getattr(self, f"{default}_collection")
        if tensor != default:
            return Selector([kind], (re.compile(f"^{re.escape(tensor)}$"),))
        return Selector([kind], (), [collection] * (collection != default))

    def faults(self, run: RuleData) -> Iterator[Finding]:
        labels, predictions = (_name(run, self._selector(kind), kind) for kind in (Kind.LABEL, Kind.PREDICTION))
        if run.is_live and not has_levelled_off(run):
            raise CannotRun("The model is still learning. It is judged once the loss levels off, or at the end.")
        truth, predicted = _outcomes(run, labels, predictions, _CONFUSION_SAMPLES)
        if self.category_no and truth.max() >= self.category_no:
            raise CannotRun(f"category_no is {self.category_no}, but there is a label {truth.max()}. Leave it out.")
        if not (classes := list(_by_class(truth, predicted))):
            raise CannotRun(f"No class has {_FEWEST_OF_A_CLASS} samples among the latest {len(truth)}.")
        for label, given in classes:
            others, counts = np.unique(given[given != label], return_counts=True)
            wrong = counts.sum() / len(given)
            worst = counts.max(initial=0) / len(given)
            if _exceeds(wrong, 1 - self.min_diag, len(given)) or _exceeds(worst, self.max_off_diag, len(given)):
                yield Finding(
                    f"Of {len(given)} samples of class {label}, {percent(1 - wrong)} are predicted right, and "
                    f"{percent(worst)} as class {others[counts.argmax()]}.",
                    "Check the labels of these classes, train for longer, or give the model more capacity.",
                    where=f"class {label}",
                )
