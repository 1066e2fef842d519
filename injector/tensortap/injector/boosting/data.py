"""Measures the training and evaluation sets: their common rows, a constant model's metrics, and single features."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensortap.core.boosting import is_named_like_training
from tensortap.core.format.events.boosting import EvaluationSetEvent
from tensortap.injector.boosting.model import Score
from tensortap.injector.boosting.rows import Rows
from tensortap.injector.graph.arrays import Array

#: Fewer common rows than this, between two samples, give no estimate for the whole sets.
_FEWEST_MATCHES = 5
_MOST_CLASSES = 10_000
_LOG_LOSSES = ("logloss", "binary_logloss", "mlogloss", "multi_logloss", "cross_entropy")
_ERROR_RATES = ("error", "binary_error", "merror", "multi_error")


@dataclass(frozen=True, eq=False)
class DataSet:
    """A data set's labels and weights, and its `rows` if they could be seen."""

    labels: Array
    weights: Array | None
    rows: Rows | None

    @property
    def is_weighted(self) -> bool:
        return self.weights is not None and len(self.weights) == len(self.labels) and bool(np.ptp(self.weights))

    def mean(self, values: Array) -> float:
        return float(np.average(values.astype(np.float64), weights=self.weights if self.is_weighted else None))

    def class_shares(self, classes: int = 0) -> Array | None:
        labels = self.labels
        if not len(labels) or not (0 <= labels.min() <= labels.max() < _MOST_CLASSES) or (labels % 1).any():
            return None
        counts = np.bincount(labels.astype(np.int64), self.weights if self.is_weighted else None, classes)
        return np.asarray(counts / counts.sum())


@dataclass(frozen=True)
class Data:
    """All that a model is trained and evaluated on.

    Attributes:
        evaluation: By name. The training set may be among them.
        fold: In cross-validation, the two parts of the first fold. The other members then hold all rows.
    """

    training: DataSet
    evaluation: Mapping[str, DataSet]
    fold: tuple[DataSet, DataSet] | None = None

    def describe(self, name: str, scores: Sequence[Score], gives_probabilities: bool) -> EvaluationSetEvent:
        """Measures one evaluation set, which has these scores."""
        directions = {score.metric: score.is_higher_better for score in scores}
        own = self.evaluation[name]
        is_plain = own.labels.ndim == 1 and len(own.labels) > 0 and self.training.labels.ndim == 1
        baselines = {metric: _baseline(metric, self.training, own) for metric in directions} if is_plain else {}
        shares = own.class_shares() if is_plain else None
        event = EvaluationSetEvent(
            name=name,
            rows=len(own.labels),
            baselines={metric: value for metric, value in baselines.items() if math.isfinite(value)},
            higher_is_better={metric: higher for metric, higher in directions.items() if higher is not None},
            of_raw_scores=[] if gives_probabilities else [metric for metric in directions if metric in _LOG_LOSSES],
            rarest=math.nan if shares is None else float(shares[shares > 0].min()),
        )
        if is_named_like_training(name) if self.fold else own is self.training:
            return replace(event, is_training=True)
        training, held_out = self.fold or (self.training, own)
        shared, repeated = _overlap(training, held_out)
        is_copy = len(training.labels) == len(held_out.labels) and (
            shared > 0.99 or (math.isnan(shared) and np.array_equal(training.labels, held_out.labels))
        )
        if is_copy or (is_named_like_training(name) and not shared < 0.9):
            return replace(event, is_training=True)
        is_continuous = shared > 0 and self.training.rows is not None and self.training.rows.is_continuous
        return replace(event, shared=shared, repeated=repeated, is_continuous=is_continuous)


def checksums(label_sets: Iterable[Array]) -> list[int]:
    """Tells whether two calls of `train` evaluate on the same rows, so that their metrics make one curve."""
    return [zlib.crc32(labels.tobytes()) for labels in label_sets]


def _overlap(training: DataSet, held_out: DataSet) -> tuple[float, float]:
    """The shares of held-out rows that are in the training set, and of training rows that are there twice."""
    if training.rows is None or held_out.rows is None or not (len(training.labels) and len(held_out.labels)):
        return math.nan, math.nan
    if not (len(training.rows.picked) and len(held_out.rows.picked)):
        return math.nan, math.nan
    known, counts = np.unique(training.rows.labelled_hashes(training.labels), return_counts=True)
    asked = held_out.rows.labelled_hashes(held_out.labels)
    matches = int((known[np.searchsorted(known, asked).clip(max=len(known) - 1)] == asked).sum())
    seen = len(training.rows.picked) / training.rows.count
    shared = 0 if seen < 1 and matches < _FEWEST_MATCHES else matches / len(asked) / seen
    return min(shared, 1.0), min(float(counts[counts > 1].sum() / counts.sum()) / seen, 1.0)


def _baseline(metric: str, training: DataSet, own: DataSet) -> float:
    """A metric's value for the model that predicts what is usual in the training set. NaN for an unknown metric."""
    if metric in ("auc", "auc_mu"):
        return 0.5
    if metric in ("aucpr", "average_precision"):
        return own.mean(own.labels) if own.labels.max() <= 1 else math.nan
    if metric in ("rmse", "l2"):
        squared = own.mean((own.labels - training.mean(training.labels)) ** 2)
        return squared if metric == "l2" else math.sqrt(squared)
    if metric in ("mae", "l1"):
        return own.mean(np.abs(own.labels - np.median(training.labels)))
    if metric not in (*_LOG_LOSSES, *_ERROR_RATES) or own.class_shares() is None:
        return math.nan
    usual = training.class_shares(int(own.labels.max()) + 1)
    shares = None if usual is None else own.class_shares(len(usual))
    if usual is None or shares is None:
        return math.nan
    return float(1 - shares[usual.argmax()] if metric in _ERROR_RATES else -shares @ np.log(usual.clip(1e-15)))


def explained_alone(feature: Array, labels: Array, has_classes: bool) -> float:
    """The share of the target's variation that a feature explains, in rows that are in random order.

    Rows that are neighbours by the feature are compared with rows that are not. Nothing is fitted, so a feature with
    many values has no advantage. An amount is compared by its rank too, or a few huge ones would hide a leak.
    """
    ordered = labels[np.argsort(feature, kind="stable")]
    if not has_classes:
        ranks = np.searchsorted(np.sort(ordered), ordered)
        return max(explained_by_order(ordered), explained_by_order(ranks))
    shares = np.unique(ordered, return_counts=True)[1] / len(ordered)
    return _share_removed(np.mean(np.diff(ordered) != 0), 1 - shares @ shares)


def explained_by_order(amounts: Array) -> float:
    """The share of the amounts' variance that is not found between one and the next."""
    amounts = amounts.astype(np.float64)
    return _share_removed(np.mean(np.diff(amounts) ** 2), 2 * amounts.var()) if len(amounts) > 1 else 0.0


def _share_removed(between_neighbours: Any, between_any: Any) -> float:
    return max(0.0, float(1 - between_neighbours / between_any)) if between_any > 0 else 0.0
