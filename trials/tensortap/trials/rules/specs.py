"""Turns the entries of a config's `Rules` into rules."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from tensortap.core.config import RuleSpec
from tensortap.core.errors import ConfigError, did_you_mean
from tensortap.trials.rules.boosting import TREE_RULES
from tensortap.trials.rules.builtin import BUILT_IN_RULES
from tensortap.trials.rules.charts import DEFAULT, ChartSpec
from tensortap.trials.rules.finding import Finding
from tensortap.trials.rules.grouping import run_built_in_rules
from tensortap.trials.rules.rule import Rule
from tensortap.trials.rules.sagemaker import RULES
from tensortap.trials.trial import Trial

_OURS = (*BUILT_IN_RULES, *TREE_RULES)


class Diagnose(Rule):
    """All of the diagnosis, as one rule."""

    needs = tuple(need for rule in BUILT_IN_RULES for need in rule.needs)

    def check(self, trial: Trial) -> Iterator[Finding]:
        # A supervisor knows better how the job went.
        names = {rule.name for rule in _OURS if rule.applies_to != "job"}
        return (finding for finding in run_built_in_rules(trial)[0] if finding.rule in names)


def plain(name: str) -> str:
    """`DeadRelu` and `dead_relu` are one name."""
    return re.sub("[_ -]", "", name).lower()


def charts_of(name: str) -> Sequence[ChartSpec]:
    """The charts that bear out the findings of the rule with this name."""
    known = {plain(kind.__name__): kind.charts for kind in RULES}
    known |= {plain(rule.name): rule.charts for rule in _OURS}
    return known.get(plain(name), DEFAULT)


def built_in_rule(spec: RuleSpec) -> Rule:
    """The SageMaker or diagnosis rule that a spec names. Raises `ConfigError` for a wrong name or parameter."""
    parameters = {key: value for key, value in spec.parameters.items() if key != "base_trial"}
    if spec.other_trials:
        parameters["other_trials"] = spec.other_trials
    for kind in RULES:
        if plain(kind.__name__) == plain(spec.rule):
            rule = kind.configured(parameters)
            rule.name = spec.name
            return rule
    ours = {one.name: one for one in (*_OURS, Diagnose())}
    for name, one in ours.items():
        if plain(name) == plain(spec.rule):
            if parameters:
                raise ConfigError(f"{name} has no parameters. Remove {', '.join(parameters)}.")
            return one
    hint = did_you_mean(spec.rule, [*(kind.__name__ for kind in RULES), *ours])
    raise ConfigError(f"There is no built-in rule {spec.rule!r}.{hint} A rule of your own needs its source file.")
