"""Reads what a run recorded, while it runs or afterwards, with no framework installed."""

from tensortap.core.modes import ModeKeys
from tensortap.trials.diagnosis import Diagnosis, diagnose
from tensortap.trials.diff import Diff, diff
from tensortap.trials.gaps import Gap
from tensortap.trials.profile.summary import Profile
from tensortap.trials.reader.incident import Incident
from tensortap.trials.reader.timeline import StepState
from tensortap.trials.rules import Finding
from tensortap.trials.sweep import Sweep, compare
from tensortap.trials.trial import LocalTrial, S3Trial, Tensor, Trial, create_trial, no_refresh, refresh

__all__ = [
    "Diagnosis",
    "Diff",
    "Finding",
    "Gap",
    "Incident",
    "LocalTrial",
    "ModeKeys",
    "Profile",
    "S3Trial",
    "StepState",
    "Sweep",
    "Tensor",
    "Trial",
    "compare",
    "create_trial",
    "diagnose",
    "diff",
    "no_refresh",
    "refresh",
]
