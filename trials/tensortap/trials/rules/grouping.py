"""Runs the built-in rules, folds symptoms into the findings that explain them, and puts root causes first."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress

from tensortap.core.errors import TensortapError
from tensortap.trials.analysis.record import record_of
from tensortap.trials.boosting import is_boosting
from tensortap.trials.rules.boosting import BOOSTING_RULES, TREE_RULES
from tensortap.trials.rules.builtin import BUILT_IN_RULES
from tensortap.trials.rules.builtin.base import DiagnosisRule
from tensortap.trials.rules.finding import Finding
from tensortap.trials.rules.rule import Outcome, evaluate
from tensortap.trials.trial import Trial
from tensortap.trials.words import counted, joined, listed

ALL_RULES = (*BUILT_IN_RULES, *TREE_RULES)
_RULES = {rule.name: rule for rule in ALL_RULES}
#: Some faults are noticed a step or two after their first effect.
_SLACK = 3


def rules_for(trial: Trial) -> Sequence[DiagnosisRule]:
    """The rules for the kind of model. They report any damage to the trial themselves."""
    with suppress(TensortapError, TypeError, ValueError):
        if is_boosting(record_of(trial.with_health_record())):
            return BOOSTING_RULES
    return BUILT_IN_RULES


def run_built_in_rules(trial: Trial) -> tuple[list[Finding], dict[str, Outcome]]:
    """The grouped findings, and each rule's outcome by its name."""
    outcomes = {rule.name: evaluate(rule, trial) for rule in rules_for(trial)}
    incident = trial.incident()
    findings = [finding for outcome in outcomes.values() for finding in outcome.findings]
    roots = _group(findings, may_be_overflow=incident is None or incident.stage != "input")
    return [_with_what_was_ruled_out(root, roots, outcomes) for root in roots], outcomes


def checked_families(outcomes: Mapping[str, Outcome]) -> str:
    """How many rules of each family ran and found nothing."""
    passed = [_RULES[name] for name, one in outcomes.items() if not (one.skipped or one.findings)]
    is_boosted = TREE_RULES[0].name in outcomes
    clean = Counter("the job" if is_boosted and rule not in TREE_RULES else rule.family for rule in passed)
    return joined([f"{counted(count, 'check')} of {family}" for family, count in clean.items()])


def _with_what_was_ruled_out(finding: Finding, roots: Sequence[Finding], outcomes: Mapping[str, Outcome]) -> Finding:
    if not (finding.is_problem and _RULES[finding.rule].is_outcome):
        return finding
    order = _RULES[finding.rule].order
    hints = list(dict.fromkeys(one.rule for one in roots if not one.is_problem and _RULES[one.rule].order < order))
    message = f"{finding.message} No cause was found. Ruled out by {checked_families(outcomes)}."
    fix = f"Look first at the notes on {listed(hints)}. " * bool(hints) + finding.fix
    return dataclasses.replace(finding, message=message, fix=fix)


def _group(findings: Sequence[Finding], may_be_overflow: bool) -> list[Finding]:
    """The first NaN is never folded away. It comes right after what led to it, and otherwise first."""
    roots: list[Finding] = []
    for finding in sorted(findings, key=lambda finding: not finding.is_problem):
        cause = next((n for n, root in enumerate(roots) if _explains(root, finding)), None)
        if cause is None:
            roots.append(finding)
        else:
            roots[cause] = dataclasses.replace(roots[cause], evidence=(*roots[cause].evidence, finding))
    if not any(_RULES[root.rule].overflow == "result" for root in roots):
        return roots

    def place(root: Finding) -> int:
        own = _RULES[root.rule].overflow
        if own == "result":
            return 1
        shows_growth = any(_RULES[one.rule].overflow for one in (root, *root.evidence))
        return 0 if may_be_overflow and root.is_problem and shows_growth and own != "sign" else 2

    return sorted(roots, key=place)


def _explains(cause: Finding, symptom: Finding) -> bool:
    is_related = symptom.rule in _RULES[cause.rule].explains or cause.rule in _RULES[symptom.rule].explained_by
    is_related |= _RULES[symptom.rule].is_outcome and _RULES[cause.rule].order < _RULES[symptom.rule].order
    if not cause.is_problem or symptom.rule == cause.rule or not is_related:
        return False
    return _RULES[symptom.rule].applies_to != "step" or (cause.step or 0) <= (symptom.step or 0) + _SLACK
