"""Runs the rules on a trial, and gives one verdict."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from tensortap.core.errors import TensortapError
from tensortap.trials.analysis.progress import FEWEST_STEPS, progress_of
from tensortap.trials.analysis.record import record_of
from tensortap.trials.boosting import is_boosting, outcome_of
from tensortap.trials.rules import Finding, Rule, Skipped, as_rule, evaluate
from tensortap.trials.rules.boosting import BOOSTING_RULES, FEWEST_ROUNDS
from tensortap.trials.rules.builtin import BUILT_IN_RULES
from tensortap.trials.rules.builtin.completeness import nothing_captured
from tensortap.trials.rules.builtin.loss_curve import loss_diverges
from tensortap.trials.rules.configured import configured_rules
from tensortap.trials.rules.grouping import checked_families, rules_for, run_built_in_rules
from tensortap.trials.rules.rule import Check
from tensortap.trials.trial import Trial, create_trial, no_refresh
from tensortap.trials.verdict_display import diagnosis_html, diagnosis_text
from tensortap.trials.words import counted

#: Is told how much of some work is done, and how much there is in all.
OnProgress = Callable[[int, int], None]
_POOR_OUTCOMES = {rule.name for rule in BUILT_IN_RULES if rule.is_outcome} | {loss_diverges.name}


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """The verdict on a trial.

    Attributes:
        findings: Root cause first, and notes last.
        skipped: The rules that could not run.
        checked: The names of those that did.
        outcome: How the losses and the accuracy ended, and what was checked.
        steps: The number of training steps.
        status: The trial's, when it was diagnosed.
        fewest_steps: A run of this kind is too short to judge with fewer training steps.
    """

    findings: tuple[Finding, ...]
    skipped: tuple[Skipped, ...]
    checked: tuple[str, ...]
    outcome: str = ""
    steps: int = FEWEST_STEPS
    status: str = ""
    fewest_steps: int = FEWEST_STEPS

    def __repr__(self) -> str:
        return diagnosis_text(self)

    def _repr_html_(self) -> str:
        return diagnosis_html(self)

    @property
    def ok(self) -> bool:
        """Whether there is no error and no warning."""
        return not any(finding.is_problem for finding in self.findings)

    @property
    def label(self) -> str:
        """The verdict in a word or two: `ok`, the rule that found the first problem, or why it is neither."""
        problems = [finding.rule for finding in self.findings if finding.is_problem]
        if any(finding.rule == nothing_captured.name for finding in self.findings):
            return "no training"
        if problems:
            return problems[0] + f" +{len(problems) - 1}" * (len(problems) > 1)
        if self.steps < self.fewest_steps:
            return "too short"
        return "doubtful" if any(finding.rule in _POOR_OUTCOMES for finding in self.findings) else "ok"

    def summary(self, status: str) -> str:
        """The verdict as a sentence. `status` is the trial's."""
        problems = sum(finding.is_problem for finding in self.findings)
        if any(finding.rule == nothing_captured.name for finding in self.findings):
            return "No verdict: there is no training to judge."
        so_far = " so far" * (status == "running")
        by = f"by {len(self.checked)} rules{f'; {len(self.skipped)} could not run' * bool(self.skipped)}"
        if problems:
            return f"{counted(problems, 'problem')} found{so_far} {by}."
        if self.steps < self.fewest_steps:
            return f"Too short to tell: nothing was found in {counted(self.steps, 'training step')}{so_far} {by}."
        if any(finding.rule in _POOR_OUTCOMES for finding in self.findings):
            return f"The run may have gone badly, as the notes say. No cause found{so_far} {by}."
        return f"No problem found{so_far} {by}."

    def to_json(self) -> dict[str, Any]:
        return {
            "findings": [finding.to_json() for finding in self.findings],
            "skipped": [asdict(skipped) for skipped in self.skipped],
        }


def diagnose(
    trial: Trial | str | os.PathLike[str],
    rules: Iterable[Rule | type[Rule] | Check] = (),
    *,
    on_progress: OnProgress | None = None,
) -> Diagnosis:
    """Runs the built-in rules, those that the job was configured with and any further `rules` on the trial so far.

    `on_progress` is called with the number of tensors that have been read, and the number of all.
    """
    trial = trial if isinstance(trial, Trial) else create_trial(trial)
    further = [*configured_rules(trial), *map(as_rule, rules)]
    status = trial.status  # a live trial catches up here, and then holds still so that all rules see the same steps
    with no_refresh(trial):
        if on_progress:
            _read_tensors(trial, on_progress)
        findings, outcomes = run_built_in_rules(trial)
        added = [(one.name, evaluate(one, trial)) for one in further if one not in rules_for(trial)]
        outcome, steps = _outcome(trial)
        fewest_steps = FEWEST_ROUNDS if rules_for(trial) is BOOSTING_RULES else FEWEST_STEPS
    findings += [finding for _, one in added for finding in one.findings]
    ran = [*outcomes.items(), *added]
    return Diagnosis(
        tuple(sorted(findings, key=lambda finding: not finding.is_problem)),
        tuple(one.skipped for _, one in ran if one.skipped),
        tuple(name for name, one in ran if not one.skipped),
        f"{outcome} It passed {checked_families(outcomes)}." if outcome else "",
        steps,
        status,
        fewest_steps,
    )


def _read_tensors(trial: Trial, on_progress: OnProgress) -> None:
    """Does ahead of the rules what takes most of their time. What fails here fails again for the rule that needs it."""
    with suppress(TensortapError, TypeError, ValueError), np.errstate(all="ignore"):
        record = record_of(trial.with_health_record())
        for done, info in enumerate(record.tensors, 1):
            record.sampled.read_ahead(info.name)
            on_progress(done, len(record.tensors))


def _outcome(trial: Trial) -> tuple[str, int]:
    """Damage to the trial has been reported already, as the reason why rules could not run."""
    with suppress(TensortapError, TypeError, ValueError), np.errstate(all="ignore"):
        record = record_of(trial.with_health_record())
        return outcome_of(record) if is_boosting(record) else progress_of(record).outcome, record.stop
    return "", FEWEST_STEPS
