"""Reads a LightGBM model."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tensortap.injector.boosting.model import Importances, Tensors, Tree, with_means

_CHILDREN = re.compile(r"^left_child=(.*)\nright_child=(.*)$", re.MULTILINE)
#: Other names of the settings that the checks read.
_ALIASES = {
    "unbalance": "is_unbalance",
    "unbalanced_sets": "is_unbalance",
    "num_classes": "num_class",
    "eta": "learning_rate",
    "shrinkage_rate": "learning_rate",
}


class LightGBMModel:
    """A booster, or the first fold's in cross-validation."""

    def __init__(self, model: Any, params: Mapping[str, Any]) -> None:
        self.booster = model.boosters[0] if "boosters" in vars(model) else model
        self._params = params
        self._rounds_before = 0
        self._names: list[str] = []

    def begin_round(self) -> None:
        self._rounds_before = self.booster.current_iteration()

    def settings(self) -> Mapping[str, Any]:
        settings = {_ALIASES.get(name, name): value for name, value in self._params.items() if value is not None}
        if "is_unbalance" in settings:
            settings["is_unbalance"] = str(settings["is_unbalance"]).lower() in ("true", "+")
        return settings

    def feature_names(self) -> Sequence[str]:
        self._names = self._names or list(self.booster.feature_name())
        return self._names

    def importances(self) -> Importances:
        splits, gains = (self.booster.feature_importance(kind, iteration=-1).tolist() for kind in ("split", "gain"))
        used = [
            (name, count, gain) for name, count, gain in zip(self.feature_names(), splits, gains, strict=True) if count
        ]
        return with_means({name: count for name, count, _ in used}, total_gain={name: gain for name, _, gain in used})

    def latest_trees(self) -> Sequence[Tree]:
        """A round that finds no split adds no tree, which counts as a single leaf."""
        if self.booster.current_iteration() == self._rounds_before:
            return [Tree({})]
        text = self.booster.model_to_string(num_iteration=1, start_iteration=self._rounds_before)
        return [
            Tree(dict(enumerate(zip(map(int, left.split()), map(int, right.split()), strict=True))))
            for left, right in _CHILDREN.findall(text)
        ]

    def on_request(self, wants: Callable[[Iterable[str]], bool]) -> Tensors:
        return iter(())
