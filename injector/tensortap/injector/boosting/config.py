"""What a config means for boosting."""

from __future__ import annotations

from dataclasses import replace

from tensortap.core.config import Collection, Config
from tensortap.core.config.values import BUILT_IN_COLLECTIONS, DEFAULT_INTERVAL
from tensortap.core.kinds import Kind

#: As in smdebug, for a collection whose config names no interval.
INTERVAL = 10
_FOR_NETWORKS = ("biases", "gradients", "layers")


def with_boosting_interval(config: Config) -> Config:
    return replace(
        config,
        collections=tuple(map(_with_interval, config.collections)),
        defaults=config.defaults and _with_interval(config.defaults),
    )


def for_boosting(config: Config) -> Config:
    """The health record has importances and trees where a network's has weights, and `metrics` has the losses too."""
    config = with_boosting_interval(config)
    collections = []
    for number, one in enumerate(config.collections):
        is_health = number >= len(config.requested) and (one.hidden or config.health) and bool(one.statistics)
        if one.name == "metrics":
            collections.append(replace(one, kinds=one.kinds | {Kind.LOSS}))
        elif is_health and one.name == "weights":
            collections += [
                replace(one, name=name, kinds=BUILT_IN_COLLECTIONS[name], statistics=(), full=True)
                for name in ("feature_importance", "trees")
            ]
        elif not (is_health and one.name in _FOR_NETWORKS):
            collections.append(one)
    return replace(config, collections=tuple(collections))


def _with_interval(collection: Collection) -> Collection:
    schedules = {
        mode: one if one.has_own_interval or one.interval != DEFAULT_INTERVAL else replace(one, interval=INTERVAL)
        for mode, one in collection.schedules.items()
    }
    return replace(collection, schedules=schedules)
