"""The events of a model that is trained by boosting."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from tensortap.core.format.events.base import UNKNOWN, Event


@dataclass(frozen=True, kw_only=True)
class BoostingEvent(Event):
    """Boosting began.

    Attributes:
        earlier_rounds: The rounds that the model had before the trial's step 0.
        stops_early: Whether the script uses early stopping.
        is_reweighted: Whether training weights the classes, rows or errors in a way that evaluation may not.
    """

    type: ClassVar[str] = "boosting"
    library: str
    earlier_rounds: int = 0
    stops_early: bool = False
    is_reweighted: bool = False


@dataclass(frozen=True, kw_only=True)
class EvaluationSetEvent(Event):
    """An evaluation set, measured beside the training set.

    Attributes:
        is_training: Whether it is the training set, given again to watch its loss.
        baselines: For each metric that is understood, the value of a model that ignores its inputs.
        higher_is_better: For each metric whose direction is known.
        of_raw_scores: The metrics that mean little, as they expect probabilities and the objective gives none.
        rarest: The share of the rarest class, if the labels are classes.
        shared: The share of its rows that are in the training set too, label included.
        repeated: The share of the training rows that are in the training set more than once.
        is_continuous: Whether some feature has so many values that two rows are never the same by chance.
    """

    type: ClassVar[str] = "evaluation_set"
    name: str
    rows: int
    is_training: bool = False
    baselines: Mapping[str, float] = field(default_factory=dict)
    higher_is_better: Mapping[str, bool] = field(default_factory=dict)
    of_raw_scores: Sequence[str] = ()
    rarest: float = UNKNOWN
    shared: float = UNKNOWN
    repeated: float = UNKNOWN
    is_continuous: bool = False


@dataclass(frozen=True, kw_only=True)
class TopFeaturesEvent(Event):
    """The features with the most gain so far, the first first.

    Attributes:
        gains: Each one's share of the total gain.
        explained: The share of the target's variation that each explains alone, in `rows` sampled training rows.
        like_labels: Those that have no more values than the target has classes, besides a missing one.
        explained_by_order: The share that the previous row's target explains, as in a time series.
    """

    type: ClassVar[str] = "top_features"
    gains: Mapping[str, float]
    explained: Mapping[str, float]
    like_labels: Sequence[str] = ()
    explained_by_order: float = 0.0
    rows: int
    has_classes: bool
