"""Reads what a run recorded, while it runs or afterwards, with no framework installed."""

from tensortap.core.modes import ModeKeys
from tensortap.trials.gaps import Gap
from tensortap.trials.incident import Incident
from tensortap.trials.tensor import Tensor
from tensortap.trials.timeline import StepState
from tensortap.trials.trial import Trial, create_trial, no_refresh, refresh

__all__ = ["Gap", "Incident", "ModeKeys", "StepState", "Tensor", "Trial", "create_trial", "no_refresh", "refresh"]
