"""Estimators that run an unedited training script and record it, under the names of SageMaker's SDK, version 2."""

from tensortap.core.smdebug_conflict import warn_if_shadowed as _warn_if_shadowed
from tensortap.sdk import rule_configs
from tensortap.sdk.debugger.configs import CollectionConfig, DebuggerHookConfig, TensorBoardOutputConfig
from tensortap.sdk.debugger.profiler import (
    DataloaderProfilingConfig,
    DetailedProfilingConfig,
    FrameworkProfile,
    Profiler,
    ProfilerConfig,
    PythonProfilingConfig,
)
from tensortap.sdk.debugger.rules import ProfilerRule, Rule
from tensortap.sdk.estimators.estimator import Estimator
from tensortap.sdk.estimators.frameworks import MXNet, PyTorch, TensorFlow, XGBoost
from tensortap.sdk.inputs import TrainingInput
from tensortap.sdk.job import JobFailed, TrainingJob
from tensortap.sdk.official import add_debugger
from tensortap.sdk.recording import Recording, record
from tensortap.sdk.session import Session, get_execution_role

__all__ = [
    "CollectionConfig",
    "DataloaderProfilingConfig",
    "DebuggerHookConfig",
    "DetailedProfilingConfig",
    "Estimator",
    "FrameworkProfile",
    "JobFailed",
    "MXNet",
    "Profiler",
    "ProfilerConfig",
    "ProfilerRule",
    "PyTorch",
    "PythonProfilingConfig",
    "Recording",
    "Rule",
    "Session",
    "TensorBoardOutputConfig",
    "TensorFlow",
    "TrainingInput",
    "TrainingJob",
    "XGBoost",
    "add_debugger",
    "get_execution_role",
    "record",
    "rule_configs",
]

_warn_if_shadowed()
