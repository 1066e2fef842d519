"""Rules look at a trial and report findings. These are the parts to write one with."""

from tensortap.trials.rules.finding import Finding, Skipped
from tensortap.trials.rules.rule import CannotRun, Outcome, Rule, as_rule, evaluate, need, rule

__all__ = ["CannotRun", "Finding", "Outcome", "Rule", "Skipped", "as_rule", "evaluate", "need", "rule"]
