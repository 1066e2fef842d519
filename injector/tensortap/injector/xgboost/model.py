"""Reads an XGBoost model.

A booster is never copied or sliced: a new one seeds the random generator that the model in training draws from.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from tensortap.core.boosting import is_higher_better
from tensortap.injector.boosting.model import Importances, Score, Tensors, Tree, with_means

_SETTINGS = """objective booster tree_method device seed eta max_depth max_leaves max_bin min_child_weight gamma alpha
    lambda subsample colsample_bytree colsample_bylevel colsample_bynode max_delta_step grow_policy scale_pos_weight
    num_class num_parallel_tree rate_drop"""
#: In a model that is saved as UBJSON, each is followed by a length of 8 bytes and by that many 4-byte integers.
_LEFT = re.compile(re.escape(b"left_children[$l#L"))
_RIGHT = b"right_children[$l#L"
NODE_COLUMNS = ("Tree", "Node", "ID", "Feature", "Split", "Yes", "No", "Missing", "Gain", "Cover", "Category")


def latest_scores(history: Mapping[str, Mapping[str, Sequence[Any]]]) -> list[Score]:
    """Cross-validation gives a mean and a deviation, of which the mean is taken."""
    return [
        Score(name, metric, float(last[0] if isinstance(last := values[-1], tuple) else last), is_higher_better(metric))
        for name, metrics in history.items()
        for metric, values in metrics.items()
    ]


class XGBoostModel:
    """A booster, or a cross-validation's first. SHAP values are of `training`, and predictions of `validation`."""

    def __init__(self, model: Any, training: Any, validation: Any) -> None:
        self._booster = model.cvfolds[0].bst if hasattr(model, "cvfolds") else model
        self._training = training
        self._validation = validation

    def settings(self) -> Mapping[str, Any]:
        return self._settings

    @cached_property
    def _settings(self) -> dict[str, Any]:
        found = dict(_leaves(json.loads(self._booster.save_config())))
        return {name: _number(found[name]) for name in _SETTINGS.split() if name in found}

    @property
    def _has_trees(self) -> bool:
        return bool(self._settings.get("booster") != "gblinear")

    def feature_names(self) -> Sequence[str]:
        return list(self._booster.feature_names or (f"f{number}" for number in range(self._booster.num_features())))

    def importances(self) -> Importances:
        if not self._has_trees:
            return {}
        weight = self._booster.get_score(importance_type="weight")
        try:
            totals = {kind: self._booster.get_score(importance_type=kind) for kind in ("total_gain", "total_cover")}
        except ValueError:  # trees whose leaves are vectors have only counts
            totals = {}
        return with_means(weight, **totals)

    def latest_trees(self) -> Sequence[Tree]:
        """The binary form is many times faster to make than a dump."""
        if not self._has_trees:
            return []
        raw = self._booster.save_raw("ubj")
        starts = [match.end() for match in _LEFT.finditer(raw)]
        trees = []
        for start in starts[len(starts) - len(starts) // max(self._booster.num_boosted_rounds(), 1) :]:
            children = zip(_integers(raw, start), _integers(raw, raw.index(_RIGHT, start) + len(_RIGHT)), strict=True)
            trees.append(Tree({node: pair for node, pair in enumerate(children) if pair[0] >= 0}))
        return trees

    def on_request(self, wants: Callable[[Iterable[str]], bool]) -> Tensors:
        if self._validation is not None and wants(["labels"]):
            yield "labels", self._validation.get_label()
        if self._validation is not None and wants(["predictions"]):
            yield "predictions", self._booster.predict(self._validation)
        if wants(f"trees/{column}" for column in NODE_COLUMNS) and self._has_trees:
            yield from self._nodes()
        names = self.feature_names()
        wants_mean, wants_all = (wants(f"{kind}_shap/{name}" for name in names) for kind in ("average", "full"))
        if self._training is not None and (wants_mean or wants_all):
            values = self._booster.predict(self._training, pred_contribs=True)
            means = values.mean(axis=tuple(range(values.ndim - 1)))
            for number, name in enumerate(names):
                yield f"average_shap/{name}", means[number]
                yield f"full_shap/{name}", values[..., number]

    def _nodes(self) -> Tensors:
        """The table of the latest round's trees, with the columns of `trees_to_dataframe`."""
        dumps = self._booster.get_dump(with_stats=True, dump_format="json")
        first = len(dumps) - len(dumps) // max(self._booster.num_boosted_rounds(), 1)
        rows = [row for tree in range(first, len(dumps)) for row in sorted(_rows(tree, json.loads(dumps[tree])))]
        for name, column in zip(NODE_COLUMNS, zip(*rows, strict=True), strict=False):
            yield f"trees/{name}", np.array(column)


def _rows(tree: int, root: Mapping[str, Any]) -> Iterator[tuple[Any, ...]]:
    nodes = [root]
    for node in nodes:
        nodes += node.get("children", ())
        condition = node.get("split_condition", np.nan)
        is_by_category = isinstance(condition, list)
        yield (
            tree,
            node["nodeid"],
            f"{tree}-{node['nodeid']}",
            str(node.get("split", "Leaf")),
            np.nan if is_by_category else float(condition),
            *(f"{tree}-{node[side]}" if side in node else "nan" for side in ("yes", "no", "missing")),
            float(node["leaf"] if "leaf" in node else node["gain"]),
            float(node["cover"]),
            ",".join(map(str, condition)) if is_by_category else "nan",
        )


def _integers(raw: bytearray, start: int) -> list[int]:
    count = int.from_bytes(raw[start : start + 8], "big")
    return list(np.frombuffer(raw, ">i4", count, start + 8).tolist())


def _leaves(config: Any) -> Iterator[tuple[str, str]]:
    for key, value in config.items() if isinstance(config, dict) else (("", one) for one in config):
        if isinstance(value, dict | list):
            yield from _leaves(value)
        else:
            yield key, value


def _number(text: str) -> Any:
    """XGBoost writes 0.3 as 0.300000012."""
    with suppress(ValueError):
        return int(text)
    with suppress(ValueError):
        return float(f"{float(text):.7g}")
    return text
