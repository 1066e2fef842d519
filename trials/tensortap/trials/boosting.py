"""A boosted model's metrics by round, and its feature importances."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from tensortap.core.boosting import BOOSTER, IMPORTANCE, is_higher_better, is_named_like_training
from tensortap.core.format.events.boosting import BoostingEvent, EvaluationSetEvent
from tensortap.core.kinds import Kind, TensorInfo
from tensortap.trials.analysis.record import Record
from tensortap.trials.analysis.samples import Samples
from tensortap.trials.words import number


@dataclass(frozen=True)
class Metric:
    """One metric of one evaluation set.

    Attributes:
        samples: Its value by round, with any NaN.
        data: What was measured of the set. Only automatic capture knows more than its name.
    """

    info: TensorInfo
    samples: Samples
    data: EvaluationSetEvent

    @property
    def name(self) -> str:
        return self.info.name

    @property
    def is_higher_better(self) -> bool | None:
        return self.data.higher_is_better.get(self.info.layer_type, is_higher_better(self.info.layer_type))

    @property
    def is_error_rate(self) -> bool:
        return self.info.layer_type.partition("@")[0] in ("error", "merror", "binary_error", "multi_error")

    @property
    def baseline(self) -> float:
        """The value of a model that ignores its inputs, or NaN."""
        return self.data.baselines.get(self.info.layer_type, 0.5 if self.info.layer_type == "auc" else math.nan)

    @property
    def best_row(self) -> int:
        values = self.samples.values
        return int(np.nanargmax(values) if self.is_higher_better else np.nanargmin(values))

    @property
    def best(self) -> float:
        return float(self.samples.values[self.best_row])

    @property
    def last(self) -> float:
        return float(self.samples.values[-1])

    @property
    def course(self) -> str:
        return f"{self.name} went from {number(self.samples.values[0])} to {number(self.last)}"


def is_boosting(record: Record) -> bool:
    """A trial in which a network was trained too is judged as a network's."""
    has_trees = record.all_events(BoostingEvent) or any(info.model == BOOSTER for info in record.tensors)
    return bool(has_trees) and not record.optimizers


def facts_of(record: Record) -> BoostingEvent:
    return next(iter(record.all_events(BoostingEvent)), BoostingEvent(library="xgboost"))


def evaluation_sets(record: Record) -> list[EvaluationSetEvent]:
    """Those of the first worker, in the script's order."""
    events = record.all_events(EvaluationSetEvent)
    return [event for event in events if event.worker == events[0].worker]


def metrics_of(record: Record) -> list[Metric]:
    """The most telling first: those of the last set, and of those the losses that are no error rates."""
    infos = [info for info in record.of_kind(Kind.LOSS, Kind.METRIC) if info.model == BOOSTER]
    sets = {event.name: event for event in evaluation_sets(record)}
    for name in (info.layer for info in infos):
        sets.setdefault(name, EvaluationSetEvent(name=name, rows=0, is_training=is_named_like_training(name)))
    metrics = [Metric(info, samples, sets[info.layer]) for info in infos if len(samples := record.scalars(info.name))]
    order = list(sets)
    return sorted(
        metrics, key=lambda one: (-order.index(one.data.name), one.is_error_rate, one.info.kind is Kind.METRIC)
    )


def first_loss(record: Record, is_training: bool) -> Metric | None:
    """The most telling loss of the training set, or of the other sets."""
    losses = [one for one in metrics_of(record) if one.info.kind is Kind.LOSS]
    return next((one for one in losses if one.data.is_training == is_training), None)


def latest_importances(record: Record, kind: str) -> dict[str, float]:
    """Each feature's share at the last round that has any, the largest first."""
    prefix = f"{IMPORTANCE}/{kind}/"
    series = {
        info.name.removeprefix(prefix): samples
        for info in record.of_kind(Kind.FEATURE_IMPORTANCE)
        if info.name.startswith(prefix) and len(samples := record.scalars(info.name))
    }
    last = max((samples.steps[-1] for samples in series.values()), default=0)
    shares = {name: float(samples.values[-1]) for name, samples in series.items() if samples.steps[-1] == last}
    return dict(sorted(shares.items(), key=lambda item: -item[1]))


def outcome_of(record: Record) -> str:
    """How the most telling metric of each set went, as a sentence. It may be empty."""
    first = {one.data.name: one for one in reversed(metrics_of(record))}
    return f"In {record.stop:,} rounds, {' and '.join(one.course for one in first.values())}." if first else ""
