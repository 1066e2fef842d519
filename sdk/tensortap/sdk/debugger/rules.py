"""Rules to evaluate while a job runs."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tensortap.containers.messages import say
from tensortap.core.config import RuleSpec
from tensortap.core.config.rules import parse_rules, rule_entry
from tensortap.core.errors import ConfigError
from tensortap.sdk.debugger.actions import ActionList, Actions, StopTraining, Webhook
from tensortap.sdk.debugger.configs import CollectionConfig, collection_entries
from tensortap.sdk.debugger.official_objects import is_official, rule_arguments
from tensortap.sdk.plan import Location

#: SageMaker runs each rule on an instance of its own, which these arguments describe.
_UNUSED = ("image_uri", "instance_type", "volume_size_in_gb", "container_local_output_path", "s3_output_path")


@dataclass(frozen=True)
class Rule:
    """Make one with `Rule.sagemaker`, `Rule.diagnosis` or `Rule.custom`. docs/rules.md has the rules.

    They take SageMaker's arguments for a rule's own container and output, and say that those have no effect.
    """

    spec: RuleSpec

    @property
    def name(self) -> str:
        return self.spec.name

    @classmethod
    def sagemaker(
        cls,
        base_config: Mapping[str, Any],
        name: str | None = None,
        container_local_output_path: str | None = None,
        s3_output_path: str | None = None,
        other_trials_s3_input_paths: Sequence[Location] | None = None,
        rule_parameters: Mapping[str, Any] | None = None,
        collections_to_save: Sequence[CollectionConfig] | None = None,
        actions: Actions = None,
    ) -> Rule:
        """A built-in SageMaker rule, as in `Rule.sagemaker(rule_configs.dead_relu())`."""
        if not isinstance(base_config, Mapping) or "DebugRuleConfiguration" not in base_config:
            raise ConfigError("Rule.sagemaker takes the result of a call such as rule_configs.dead_relu().")
        base = base_config["DebugRuleConfiguration"]
        given = {**base.get("RuleParameters", {}), **_parameters(rule_parameters)}
        name = name or base["RuleConfigurationName"]
        _say_unused(name, locals())
        return cls(_built_in(_spec(name, given, None, other_trials_s3_input_paths, collections_to_save, actions)))

    @classmethod
    def diagnosis(cls, rule: str = "diagnose", *, name: str | None = None, actions: Actions = None) -> Rule:
        """One of the rules of `tensortap diagnose`, such as "non_finite". By default, all of them as one."""
        return cls(_built_in(_spec(name or rule, {"rule_to_invoke": rule}, None, None, None, actions)))

    @classmethod
    def custom(
        cls,
        name: str,
        image_uri: str | None = None,
        instance_type: str | None = None,
        volume_size_in_gb: int | None = None,
        source: Location | None = None,
        rule_to_invoke: str | None = None,
        container_local_output_path: str | None = None,
        s3_output_path: str | None = None,
        other_trials_s3_input_paths: Sequence[Location] | None = None,
        rule_parameters: Mapping[str, Any] | None = None,
        collections_to_save: Sequence[CollectionConfig] | None = None,
        actions: Actions = None,
    ) -> Rule:
        """The class or function `rule_to_invoke`, by default `name`, in the Python file `source`."""
        from tensortap.trials.rules.custom import check_source

        if not isinstance(source, str | os.PathLike):
            raise ConfigError(f"The rule {name!r} has no source. Give source= the Python file that defines it.")
        _say_unused(name, locals())
        given = {"rule_to_invoke": name, **_parameters(rule_parameters)}
        given["rule_to_invoke"] = rule_to_invoke or given["rule_to_invoke"]
        spec = _spec(name, given, os.path.abspath(source), other_trials_s3_input_paths, collections_to_save, actions)
        check_source(os.fspath(source), spec.rule)
        return cls(spec)


@dataclass(frozen=True)
class ProfilerRule:
    """A rule on the profile. As for `Rule`, the arguments for a rule's own container and output have no effect."""

    spec: RuleSpec

    @property
    def name(self) -> str:
        return self.spec.name

    @classmethod
    def sagemaker(
        cls,
        base_config: Any,
        name: str | None = None,
        container_local_output_path: str | None = None,
        s3_output_path: str | None = None,
        instance_type: str | None = None,
        volume_size_in_gb: int | None = None,
        *,
        actions: Actions = None,
    ) -> ProfilerRule:
        """A built-in profiler rule, as in `ProfilerRule.sagemaker(rule_configs.ProfilerReport())`."""
        if not hasattr(base_config, "rule_parameters"):
            raise ConfigError("ProfilerRule.sagemaker takes an object such as rule_configs.ProfilerReport().")
        name = name or base_config.rule_name
        _say_unused(name, locals())
        given = _parameters(base_config.rule_parameters)
        return cls(_built_in(_spec(name, given, None, None, None, actions)))

    @classmethod
    def custom(
        cls,
        name: str,
        image_uri: str | None = None,
        instance_type: str | None = None,
        volume_size_in_gb: int | None = None,
        source: Location | None = None,
        rule_to_invoke: str | None = None,
        container_local_output_path: str | None = None,
        s3_output_path: str | None = None,
        rule_parameters: Mapping[str, Any] | None = None,
    ) -> ProfilerRule:
        """The same as `Rule.custom`: any rule can read the profile."""
        _say_unused(name, locals())
        rule = Rule.custom(name, source=source, rule_to_invoke=rule_to_invoke, rule_parameters=rule_parameters)
        return cls(rule.spec)


def rule_entries(rules: Sequence[Rule | ProfilerRule]) -> list[dict[str, Any]]:
    if isinstance(rules, list | tuple):
        rules = [_as_ours(rule) for rule in rules]
    if not isinstance(rules, list | tuple) or not all(isinstance(rule, Rule | ProfilerRule) for rule in rules):
        raise ConfigError("rules must be a list such as [Rule.sagemaker(rule_configs.dead_relu())].")
    return [rule_entry(rule.spec) for rule in rules]


def _as_ours(rule: Any) -> Any:
    if not is_official(rule, "RuleBase"):
        return rule
    arguments = rule_arguments(rule)
    return Rule.custom(**arguments) if "source" in arguments else Rule.sagemaker(**arguments)


def _say_unused(name: str, arguments: Mapping[str, Any]) -> None:
    if unused := [argument for argument in _UNUSED if arguments.get(argument)]:
        say(f"The rule {name} runs inside the job, so these have no effect: {', '.join(unused)}.")


def _built_in(spec: RuleSpec) -> RuleSpec:
    from tensortap.trials.rules.specs import built_in_rule

    built_in_rule(spec)
    return spec


def _parameters(given: Mapping[str, Any] | None) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if hasattr(value, "tolist"):
            return value.tolist()
        if hasattr(value, "name"):  # a mode
            return value.name
        raise ConfigError(f"rule_parameters holds a {type(value).__name__}. Give strings, numbers or lists of them.")

    if not isinstance(given, Mapping | None):
        raise ConfigError(f"rule_parameters must be a dict, not a {type(given).__name__}.")
    return dict(json.loads(json.dumps(dict(given or {}), default=plain)))


def _spec(
    name: str,
    parameters: Mapping[str, Any],
    source: str | None,
    others: Sequence[Location] | Location | None,
    collections: Sequence[CollectionConfig] | None,
    actions: Actions,
) -> RuleSpec:
    given = actions if isinstance(actions, list | tuple) else [] if actions is None else [actions]
    listed = ActionList(*given).actions
    entry = {
        "RuleConfigurationName": name,
        "RuleParameters": parameters,
        "Source": source,
        "OtherTrials": [
            os.fspath(path) for path in ([others] if isinstance(others, str | os.PathLike) else others or ())
        ],
        "CollectionsToSave": collection_entries(collections, "collections_to_save"),
        "Actions": [
            *("stop" for action in listed if isinstance(action, StopTraining)),
            *({"webhook": action.url} for action in listed if isinstance(action, Webhook)),
        ],
    }
    return parse_rules([entry])[0]
