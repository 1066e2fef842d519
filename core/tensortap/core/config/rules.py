"""The `Rules` key. Only its form is checked here; `tensortap.trials` knows the rules and their parameters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

from tensortap.core.config.members import members_of, value_of
from tensortap.core.config.parameters import TEXT
from tensortap.core.config.values import RuleSpec
from tensortap.core.errors import ConfigError, did_you_mean

KEYS = ("RuleConfigurationName", "RuleParameters", "Source", "OtherTrials", "CollectionsToSave", "Actions")
ACTIONS = ("report", "stop", "webhook")


def parse_rules(entries: Any) -> tuple[RuleSpec, ...]:
    specs = [_rule(entry, f"Rules[{n}]") for n, entry in enumerate(_listed(entries, "Rules", '["DeadRelu"]'))]
    names = [spec.name for spec in specs]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise ConfigError(f"Two rules are named {twice!r}. Give each a name of its own.")
    return tuple(specs)


def rules_of(document: Mapping[str, Any]) -> tuple[RuleSpec, ...]:
    return parse_rules(document.get("Rules") or [])


def rule_entry(spec: RuleSpec) -> dict[str, Any]:
    """The entry of `Rules` that gives this spec."""
    return {
        "RuleConfigurationName": spec.name,
        "RuleParameters": {"rule_to_invoke": spec.rule, **spec.parameters},
        "Source": spec.source,
        "OtherTrials": list(spec.other_trials),
        "CollectionsToSave": list(spec.collections),
        "Actions": [*["stop"] * spec.stops, *({"webhook": url} for url in spec.webhooks)],
    }


def _rule(entry: Any, where: str) -> RuleSpec:
    members = members_of({"RuleConfigurationName": entry} if isinstance(entry, str) else entry, KEYS, where)
    given = members.get("RuleParameters", {})
    if not isinstance(given, Mapping):
        raise ConfigError(f'{where}.RuleParameters must be an object in braces, such as {{"threshold": 0.1}}.')
    parameters = {str(key): value for key, value in given.items() if value is not None}
    rule = parameters.pop("rule_to_invoke", members.get("RuleConfigurationName"))
    if rule is None:
        raise ConfigError(f"{where} names no rule. Add a RuleConfigurationName, such as 'DeadRelu'.")
    others = _listed(members.get("OtherTrials", []), f"{where}.OtherTrials", '["s3://bucket/run"]')
    actions = _listed(members.get("Actions", []), f"{where}.Actions", '["stop"]')
    webhooks = [_webhook(action, f"{where}.Actions[{n}]") for n, action in enumerate(actions)]
    return RuleSpec(
        value_of(members.get("RuleConfigurationName", rule), TEXT, f"{where}.RuleConfigurationName"),
        value_of(rule, TEXT, f"{where}.RuleParameters.rule_to_invoke"),
        parameters,
        value_of(members["Source"], TEXT, f"{where}.Source") if "Source" in members else None,
        tuple(value_of(path, TEXT, f"{where}.OtherTrials") for path in others),
        tuple(_listed(members.get("CollectionsToSave", []), f"{where}.CollectionsToSave", '[{"CollectionName": ...}]')),
        "stop" in actions,
        tuple(dict.fromkeys(filter(None, webhooks))),
    )


def _listed(value: Any, where: str, example: str) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        raise ConfigError(f"{where} must be a list, such as {example}.")
    return value


def _webhook(action: Any, where: str) -> str | None:
    """Errors never show the action, since it may be a URL that holds a secret."""
    if action in ("report", "stop"):
        return None
    if not isinstance(action, Mapping) or list(action) != ["webhook"]:
        hint = did_you_mean(action, ACTIONS) if isinstance(action, str) else ""
        raise ConfigError(f'{where} is not an action.{hint} Use "report", "stop" or {{"webhook": URL}}.')
    if not is_web_address(action["webhook"]):
        raise ConfigError(f"{where}: a webhook needs an http:// or https:// URL, in ASCII and without spaces.")
    return str(action["webhook"])


def is_web_address(url: object) -> bool:
    if not isinstance(url, str) or not all(" " < character <= "~" for character in url):
        return False
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
