"""SageMaker's configs of its profiler, as settings of ours.

The phases of each step, the stacks, the loaders and communication are always profiled. So of all the ranges, only that
of `DetailedProfilingConfig` asks for more: the framework's own profiler.
"""

from __future__ import annotations

import dataclasses
import json
import math
import os
import re
from dataclasses import dataclass
from typing import Any

from tensortap.containers.messages import say
from tensortap.core.errors import ConfigError
from tensortap.sdk.debugger.configs import DebuggerHookConfig, checked_hook
from tensortap.sdk.debugger.official_objects import is_official
from tensortap.sdk.debugger.rules import ProfilerRule

_DEFAULT_STEP = 5
#: The members of a range, by their names in the official package's requests, and the parameters that they become.
_RANGE = {
    "StartStep": ("start_step", "profile_start_step"),
    "NumSteps": ("num_steps", "profile_steps"),
    "StartTimeInSecSinceEpoch": ("start_unix_time", "profile_start_time"),
    "Duration": ("duration", "profile_seconds"),
}
RUNNING_JOB = "A job's profile is set when it starts, and is on by default. Give the estimator profiler_config."


@dataclass
class DetailedProfilingConfig:
    """A range of steps, or else of time, for the framework's own profiler. By default, step 5."""

    start_step: int | None = None
    num_steps: int | None = None
    start_unix_time: float | None = None
    duration: float | None = None
    profile_default_steps: bool = False

    def __post_init__(self) -> None:
        if {self.start_step, self.num_steps} != {None} != {self.start_unix_time, self.duration}:
            raise ConfigError("Give start_step and num_steps, or start_unix_time and duration, but not both kinds.")


@dataclass
class DataloaderProfilingConfig(DetailedProfilingConfig):
    metrics_regex: str = ".*"


@dataclass
class PythonProfilingConfig(DetailedProfilingConfig):
    python_profiler: object = None
    cprofile_timer: object = None


@dataclass
class FrameworkProfile:
    """The range is that of `detailed_profiling_config`, or this one's own if no config is given.

    The first four arguments set up smdebug's trace files, which have no counterpart: the profile is in the trial.
    """

    local_path: str = "/opt/ml/output/profiler"
    file_max_size: int = 10485760
    file_close_interval: float = 60
    file_open_fail_threshold: int = 50
    detailed_profiling_config: DetailedProfilingConfig | None = None
    dataloader_profiling_config: DetailedProfilingConfig | None = None
    python_profiling_config: DetailedProfilingConfig | None = None
    horovod_profiling_config: DetailedProfilingConfig | None = None
    smdataparallel_profiling_config: DetailedProfilingConfig | None = None
    start_step: int | None = None
    num_steps: int | None = None
    start_unix_time: float | None = None
    duration: float | None = None

    def __post_init__(self) -> None:
        self.detailed()

    def detailed(self) -> DetailedProfilingConfig | None:
        if any(value is not None for name, value in vars(self).items() if name.endswith("_profiling_config")):
            return self.detailed_profiling_config
        return DetailedProfilingConfig(self.start_step, self.num_steps, self.start_unix_time, self.duration)


@dataclass
class Profiler:
    """Runs the framework's own profiler from the first step's end, for `cpu_profiling_duration` seconds."""

    cpu_profiling_duration: str = "3600"
    file_rotation_interval: str = "600"


@dataclass
class ProfilerConfig:
    """The settings of a job's profile.

    Attributes:
        s3_output_path: Where the trial goes, with the profile in it, unless the debugger's config says so.
    """

    s3_output_path: str | os.PathLike[str] | None = None
    system_monitor_interval_millis: int | None = None
    framework_profile_params: FrameworkProfile | None = None
    profile_params: Profiler | None = None
    disable_profiler: bool = False


def hook_with_profiler(hook: Any, rules: Any, config: Any, is_disabled: bool = False) -> DebuggerHookConfig | None:
    """Checks an estimator's `debugger_hook_config`, `profiler_config` and `disable_profiler`, and joins them."""
    if not (isinstance(config, ProfilerConfig | None) or is_official(config, "ProfilerConfig")):
        raise ConfigError(f"profiler_config is a {type(config).__name__}. Give a tensortap.sdk.ProfilerConfig.")
    is_disabled = is_disabled or bool(config and config.disable_profiler)
    listed = rules if isinstance(rules, list | tuple) else ()  # `checked_hook` refuses anything else
    has_rules = any(isinstance(rule, ProfilerRule) or is_official(rule, "ProfilerRule") for rule in listed)
    if is_disabled and has_rules:
        raise ConfigError("Profiler rules need the profile, but disable_profiler is set. Remove one or the other.")
    if hook is False and not is_disabled and (config or has_rules):
        hook = DebuggerHookConfig(hook_parameters={"health_record": False})
    checked = checked_hook(hook, rules)
    if checked is None or not (config or is_disabled):
        return checked
    parameters = {"profile": False} if is_disabled else _parameters(config)
    path = None if is_disabled else config.s3_output_path
    if path and checked.s3_output_path and path != checked.s3_output_path:
        say(f"The profile is a part of the trial, so it goes to {checked.s3_output_path} and not to {path}.")
    return dataclasses.replace(
        checked,
        s3_output_path=checked.s3_output_path or path,
        hook_parameters={**parameters, **(checked.hook_parameters or {})},
    )


def _parameters(config: Any) -> dict[str, Any]:
    parameters = {}
    if config.system_monitor_interval_millis is not None:
        parameters["monitor_milliseconds"] = config.system_monitor_interval_millis
    if config.profile_params is not None:
        request = getattr(config.profile_params, "profiling_parameters", None)
        seconds = request["CPUProfilingDuration"] if request else config.profile_params.cpu_profiling_duration
        return {**parameters, "profile_seconds": seconds}
    if (detailed := _detailed_range(config.framework_profile_params)) is not None:
        given = {ours: getattr(detailed, name) for name, ours in _RANGE.values()}
        given = {name: math.ceil(x) if isinstance(x, float) else x for name, x in given.items() if x is not None}
        parameters |= given if given and not detailed.profile_default_steps else {"profile_start_step": _DEFAULT_STEP}
    return parameters


def _detailed_range(profile: Any) -> DetailedProfilingConfig | None:
    if isinstance(profile, FrameworkProfile | None):
        return profile.detailed() if profile else None
    if not is_official(profile, "FrameworkProfile"):
        raise ConfigError(f"framework_profile_params is a {type(profile).__name__}. Give a FrameworkProfile.")
    if (text := profile.profiling_parameters.get("DetailedProfilingConfig")) is None:
        return None
    members = json.loads(re.sub(r",\s*}", "}", text))
    return DetailedProfilingConfig(**{name: members.get(key) for key, (name, _) in _RANGE.items()})
