"""The names of what boosting records, and what the names of XGBoost's and LightGBM's metrics tell."""

from __future__ import annotations

import functools
import re

from tensortap.core.harmless import words_of
from tensortap.core.kinds import Kind, TensorInfo

#: The `model` of every tensor that boosting records.
BOOSTER = "boosted trees"
IMPORTANCE = "feature_importance"
DEPTH = "trees/depth"
LEAVES = "trees/leaves"

_KINDS = {
    IMPORTANCE: Kind.FEATURE_IMPORTANCE,
    "trees": Kind.TREE,
    "hyperparameters": Kind.HYPERPARAMETER,
    "average_shap": Kind.AVERAGE_SHAP,
    "full_shap": Kind.FULL_SHAP,
    "labels": Kind.LABEL,
    "predictions": Kind.PREDICTION,
}
#: A metric's name is matched as `words_of` gives it.
_SCORES = re.compile(
    r"(^|_)(auc|aucpr|auroc|map|ndcg|mrr|pre|ams|acc|accuracy|f1|f2|r2|precision|recall|gini|kappa|qwk|mcc|score"
    r"|corr|pearsonr?|spearmanr?)($|_)"
)
_LOSSES = re.compile(
    r"loss|error|deviance|nloglik|entropy|(^|_)(r?ms[lp]?e|[sw]?ma?pe|mas?e|mphe|l[12]|quantile|pinball|huber|fair"
    r"|poisson|gamma|tweedie|kullback_leibler|brier|nll|cost|err)($|_)"
)


@functools.cache
def is_higher_better(metric: str) -> bool | None:
    """None for a metric of the script's own whose name does not tell."""
    words = words_of(metric)
    if _LOSSES.search(words):
        return False
    return True if _SCORES.search(words) else None


def is_named_like_training(data_set: str) -> bool:
    return "train" in data_set.lower()


def metric_info(data_set: str, metric: str, is_loss: bool, is_training: bool) -> TensorInfo:
    """A metric of an evaluation set. Its `layer` is the set, and its `layer_type` is the metric."""
    kind = Kind.LOSS if is_loss else Kind.METRIC
    return TensorInfo(f"{data_set}-{metric}", kind, BOOSTER, data_set, metric, objective=is_loss and is_training)


def info_by_name(name: str) -> TensorInfo | None:
    """Describes a tensor by its name alone. None if boosting has no such name."""
    if kind := _KINDS.get(name.partition("/")[0]):
        return TensorInfo(name, kind, BOOSTER, order=1)
    data_set, _, metric = name.partition("-")
    if not metric or "/" in data_set:
        return None
    return metric_info(data_set, metric, is_higher_better(metric) is False, is_named_like_training(data_set))
