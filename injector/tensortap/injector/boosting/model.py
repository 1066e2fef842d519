"""What an adapter tells about a model of trees, and the tensors that are made of that."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from tensortap.core.boosting import DEPTH, IMPORTANCE, LEAVES
from tensortap.core.format.tensors import TEXT, text_tensor
from tensortap.core.statistics import summarize
from tensortap.injector.graph.arrays import Array, ArrayOps
from tensortap.injector.recording.readings import Reading
from tensortap.injector.recording.selection import Form

#: By kind, such as `total_gain`, and then by feature. A feature that no tree splits on is left out.
Importances = Mapping[str, Mapping[str, float]]
Tensors = Iterator[tuple[str, Any]]


class Score(NamedTuple):
    """A metric's value on an evaluation set. `is_higher_better` is None if that is not known."""

    data_set: str
    metric: str
    value: float
    is_higher_better: bool | None


class Tree(NamedTuple):
    """The children of each split, by the number of its node. A leaf has no entry."""

    children: Mapping[int, tuple[int, int]]

    def shape(self) -> tuple[int, int]:
        """The depth and the number of leaves. Nodes that were pruned away are not reached."""
        depth = splits = 0
        level = [0]
        while level := [child for node in level for child in self.children.get(node, ())]:
            depth += 1
            splits += len(level) // 2
        return depth, splits + 1


class Model(Protocol):
    """A model in training. Nothing here may change it, copy it or run the script's code."""

    def settings(self) -> Mapping[str, Any]: ...

    def feature_names(self) -> Sequence[str]: ...

    def importances(self) -> Importances: ...

    def latest_trees(self) -> Sequence[Tree]:
        """The trees that the latest round has added."""

    def on_request(self, wants: Callable[[Iterable[str]], bool]) -> Tensors:
        """The tensors that only a config asks for. `wants` tells whether any of some names is due."""


def importance_tensors(importances: Importances, features: Iterable[str]) -> Tensors:
    """The shares of these features. Each kind sums to 1 over all features."""
    features = list(features)
    for kind, scores in importances.items():
        total = sum(scores.values())
        for feature in features if total > 0 else ():
            yield f"{IMPORTANCE}/{kind}/{feature}", scores[feature] / total


def with_means(weight: Mapping[str, float], **totals: Mapping[str, float]) -> Importances:
    """Adds `gain` to `total_gain`, and so on: the mean over a feature's splits."""
    means = {
        kind.removeprefix("total_"): {name: scores[name] / count for name, count in weight.items()}
        for kind, scores in totals.items()
    }
    return {"weight": weight, **means, **totals}


def shape_tensors(trees: Sequence[Tree]) -> Tensors:
    """With several trees in a round, as for several classes, the greatest depth and the mean number of leaves."""
    if shapes := [tree.shape() for tree in trees]:
        yield DEPTH, float(max(depth for depth, _ in shapes))
        yield LEAVES, sum(leaves for _, leaves in shapes) / len(shapes)


def setting_tensors(settings: Mapping[str, Any]) -> Tensors:
    for name, value in settings.items():
        parts = value if isinstance(value, list | tuple) else [value]
        if parts and all(isinstance(part, str | int | float | np.number) for part in parts):
            yield f"hyperparameters/{name}", np.array(parts)


class TextOps(ArrayOps):
    """Reads arrays of strings too. Their statistics are NaN."""

    def read(self, tensor: Any, form: Form, unit_axis: int) -> Reading:
        if not is_text(tensor):
            return super().read(tensor, form, unit_axis)
        fields = summarize(np.full(1, np.nan), form.groups) if form.groups else ()
        return Reading(TEXT, tensor.shape, fields, text_tensor(tensor) if form.full else None)


def is_text(array: Array) -> bool:
    return bool(array.dtype.kind == "U")
