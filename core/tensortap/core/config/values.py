"""The values of a parsed config, with all defaults and inheritance resolved."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tensortap.core.kinds import ACTIVATIONS, Kind, TensorInfo
from tensortap.core.modes import ModeKeys

AUTO = "auto"
OFF = "off"
DEFAULT_INTERVAL = 500

BUILT_IN_COLLECTIONS: Mapping[str, frozenset[Kind]] = {
    "all": frozenset(Kind) - {Kind.INCIDENT, Kind.OPTIMIZER_STATE, Kind.LABEL, Kind.PREDICTION},
    "default": frozenset(),
    "weights": frozenset({Kind.WEIGHT}),
    "biases": frozenset({Kind.BIAS}),
    "gradients": frozenset({Kind.GRADIENT}),
    "losses": frozenset({Kind.LOSS}),
    "layers": ACTIVATIONS,
    "activations": ACTIVATIONS,
    "inputs": frozenset({Kind.MODEL_INPUT}),
    "outputs": frozenset({Kind.MODEL_OUTPUT}),
    "labels": frozenset({Kind.LABEL}),
    "predictions": frozenset({Kind.PREDICTION}),
    "metrics": frozenset({Kind.METRIC}),
    "sm_metrics": frozenset(),
    "scalars": frozenset({Kind.LEARNING_RATE, Kind.SCALAR}),
    "optimizer_variables": frozenset({Kind.OPTIMIZER_STATE}),
    "feature_importance": frozenset({Kind.FEATURE_IMPORTANCE}),
    "trees": frozenset({Kind.TREE}),
    "hyperparameters": frozenset({Kind.HYPERPARAMETER}),
    "average_shap": frozenset({Kind.AVERAGE_SHAP}),
    "full_shap": frozenset({Kind.FULL_SHAP}),
}


@dataclass(frozen=True)
class Schedule:
    """A step is saved if it is listed, or if it lies in [start, end) and the interval divides it."""

    interval: int | str = DEFAULT_INTERVAL
    steps: frozenset[int] = frozenset()
    start: int = 0
    end: int | None = None
    #: False if the config leaves the interval open. Boosting then has a default of its own.
    has_own_interval: bool = field(default=True, compare=False)

    def includes(self, step: int, sampled: bool = False) -> bool:
        """Whether a step is saved. An `auto` interval saves the steps that the automatic schedule has `sampled`."""
        if step in self.steps:
            return True
        if step < self.start or (self.end is not None and step >= self.end):
            return False
        if isinstance(self.interval, str):
            return sampled and self.interval == AUTO
        return step % self.interval == 0


@dataclass(frozen=True)
class Collection:
    """A set of tensors, when to save them, and in what form. A tensor's shape is saved in every form.

    Attributes:
        full: Whether the values themselves are saved.
        follows: Whether the collection is also saved at each step at which another one is, hidden ones aside.
        drawn: Whether its members get a histogram while TensorBoard's files are written.
        names: Members that a script has named in full.
        hidden: Whether it is part of a health record that is kept beside the requested collections, and not listed.
    """

    name: str
    schedules: Mapping[ModeKeys, Schedule]
    kinds: frozenset[Kind] = frozenset()
    layer_types: frozenset[str] = frozenset()
    patterns: tuple[re.Pattern[str], ...] = ()
    statistics: tuple[str, ...] = ()
    full: bool = True
    follows: bool = False
    names: frozenset[str] = frozenset()
    drawn: bool = True
    hidden: bool = False

    def holds(self, info: TensorInfo) -> bool:
        if info.kind in self.kinds and (not self.layer_types or info.layer_type.lower() in self.layer_types):
            return True
        return info.name in self.names or any(pattern.search(info.name) for pattern in self.patterns)

    def may_hold(self, kind: Kind) -> bool:
        return kind in self.kinds or bool(self.patterns or self.names)

    def describe(self) -> dict[str, Any]:
        """The collection as a trial stores it, under the config's keys."""
        schedules = {
            mode.name: {
                "save_interval": schedule.interval,
                "save_steps": sorted(schedule.steps),
                "start_step": schedule.start,
                "end_step": schedule.end,
            }
            for mode, schedule in self.schedules.items()
        }
        return {
            "name": self.name,
            "include_regex": [pattern.pattern for pattern in self.patterns],
            "save_config": schedules,
            "reductions": list(self.statistics),
            "save_raw_tensor": self.full,
        }


@dataclass(frozen=True)
class Options:
    """The hook parameters that apply to the whole run. `config.parameters` describes each."""

    include_workers: str = "one"
    overhead_budget: float = 0.02
    eval_cap: int | None = 100
    replay_activations: bool = False
    nan_replay: bool = False
    save_incident_batch: bool = True
    keep_arguments: tuple[str, ...] = ()
    queue_megabytes: int = 256
    spool_megabytes: int = 8192
    export_tensorboard: bool = False
    tensorboard_dir: str | None = None
    profile: bool = True
    hang_seconds: int = 30
    monitor_milliseconds: int = 500
    profile_start_step: int | None = None
    profile_steps: int | None = None
    profile_start_time: int | None = None
    profile_seconds: int | None = None


@dataclass(frozen=True)
class RuleSpec:
    """An entry of `Rules`.

    Attributes:
        name: What statuses and messages call it.
        rule: A built-in rule, or a class or function in the file `source`.
        collections: Entries like those of `CollectionConfigurations`, to save besides what the rule needs.
        stops: Whether the job is stopped when the rule fires.
        webhooks: URLs, which may hold secrets.
    """

    name: str
    rule: str
    parameters: Mapping[str, Any] = field(default_factory=dict)
    source: str | None = None
    other_trials: tuple[str, ...] = ()
    collections: tuple[Mapping[str, Any], ...] = ()
    stops: bool = False
    webhooks: tuple[str, ...] = field(default=(), repr=False)

    def describe(self) -> dict[str, Any]:
        """The rule as a trial stores it. Actions and custom parameters are left out, as they may hold secrets."""
        if self.source:
            return {"name": self.name, "custom": True}
        return {"name": self.name, "rule": self.rule, "parameters": self.parameters, "other_trials": self.other_trials}


@dataclass(frozen=True)
class Config:
    """A parsed config.

    Attributes:
        collections: All that is saved, the implicit losses and the health record included.
        requested: The names of the collections that the user asked for.
        health: Whether the health record is among what the user asked for. Otherwise it is hidden, or off.
        rules: What a supervisor is to evaluate.
        defaults: A collection with no members that has the hook parameters, for those that a script adds.
    """

    local_path: str | None = None
    s3_path: str | None = None
    collections: tuple[Collection, ...] = ()
    requested: tuple[str, ...] = ()
    health: bool = False
    options: Options = field(default_factory=Options)
    rules: tuple[RuleSpec, ...] = ()
    defaults: Collection | None = None
    save_all: bool = False

    def with_tensorboard_dir(self, place: str) -> Config:
        return replace(self, options=replace(self.options, export_tensorboard=True, tensorboard_dir=place))
