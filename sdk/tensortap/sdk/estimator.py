"""The estimator: checks its arguments, plans a job, and hands it to a back end."""

from __future__ import annotations

import inspect
import os
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from tensortap.containers import hyperparameters as names
from tensortap.core.errors import ConfigError, did_you_mean
from tensortap.sdk import backends
from tensortap.sdk.debugger import DebuggerHookConfig, debug_document
from tensortap.sdk.job import TrainingJob
from tensortap.sdk.plan import (
    DEFAULT_OUTPUT,
    JobPlan,
    Location,
    check_job_name,
    existing,
    locate,
    new_job_name,
    plan_channels,
    plan_environment,
    plan_source,
)
from tensortap.sdk.rules import Rule, rule_entries

#: SageMaker's arguments that we lack, each with the value, besides None or an empty one, that asks for nothing.
_HARMLESS: Mapping[str, object] = {
    **dict.fromkeys(("checkpoint_local_path", "checkpoint_s3_uri", "code_location", "distribution", "max_wait")),
    **dict.fromkeys(("enable_network_isolation", "experiment_config", "metric_definitions", "profiler_config")),
    **dict.fromkeys(("sagemaker_session", "security_group_ids", "subnets", "tags", "use_spot_instances")),
    "tensorboard_output_config": None,
    "disable_profiler": True,
    "input_mode": "File",
    "volume_size": 30,
}


class Estimator:
    """Runs a training script under SageMaker's container contract, and records it. docs/sdk.md has each argument."""

    _framework: ClassVar[str | None] = None

    def __init__(
        self,
        image_uri: str | None = None,
        role: str | None = None,
        instance_count: int | None = 1,
        instance_type: str | None = None,
        *,
        entry_point: Location | None = None,
        source_dir: Location | None = None,
        dependencies: Sequence[Location] | None = None,
        hyperparameters: Mapping[str, Any] | None = None,
        arguments: Sequence[object] | None = None,
        environment: Mapping[str, Any] | None = None,
        output_path: Location | None = None,
        base_job_name: str | None = None,
        max_run: float = 24 * 60 * 60,
        debugger_hook_config: DebuggerHookConfig | bool | None = None,
        rules: Sequence[Rule] | None = None,
        **unsupported: Any,
    ) -> None:
        _refuse(unsupported, type(self))
        for name, value in (("dependencies", dependencies), ("arguments", arguments)):
            if not isinstance(value, list | tuple | None):
                raise ConfigError(f"{name} is {value!r}. Give a list.")
        for name, members in (("hyperparameters", hyperparameters), ("environment", environment)):
            if not isinstance(members, Mapping | None):
                raise ConfigError(f"{name} must be a dict, not a {type(members).__name__}.")
        self.image_uri, self.role, self.instance_count = image_uri, role, instance_count
        self.instance_type = instance_type or ("local" if image_uri else "process")
        self.entry_point, self.source_dir, self.dependencies = entry_point, source_dir, list(dependencies or ())
        self._hyperparameters, self.arguments = dict(hyperparameters or {}), list(arguments or ())
        self.environment, self.output_path = dict(environment or {}), output_path
        self.base_job_name, self.max_run, self.debugger_hook_config = base_job_name, max_run, debugger_hook_config
        self.rules = [] if rules is None else rules
        self.latest_training_job: TrainingJob | None = None
        self.jobs: list[TrainingJob] = []
        self._latest_plan: JobPlan | None = None
        self._check_settings()

    def hyperparameters(self) -> dict[str, Any]:
        return dict(self._hyperparameters)

    def set_hyperparameters(self, **values: Any) -> None:
        self._hyperparameters.update(values)

    def fit(
        self,
        inputs: Location | Mapping[str, Location] | None = None,
        wait: bool = True,
        logs: bool | str = True,
        job_name: str | None = None,
        **unsupported: Any,
    ) -> None:
        """Runs a job. One path as `inputs` is the channel "training". Raises `JobFailed` if the job fails.

        Without `wait`, it returns once the trial can be opened, and the job outlives this process.
        """
        _refuse(unsupported, self.fit)
        plan = self._plan(inputs, job_name)
        job = backends.start(plan)
        self._latest_plan, self.latest_training_job = plan, job
        self.jobs.append(job)
        if wait:
            job.wait(logs)

    @property
    def model_data(self) -> str:
        """Where the latest job's model.tar.gz is, once that job has ended."""
        if self._latest_plan is None:
            raise ConfigError("There is no model yet. Call fit() first.")
        return self._latest_plan.model_data

    def latest_job_debugger_artifacts_path(self) -> str | None:
        """The latest job's trial, for `create_trial`. None if that job records nothing."""
        if self._latest_plan is None:
            raise ConfigError("There is no trial yet. Call fit() first.")
        return self._latest_plan.trial

    def _hook(self) -> DebuggerHookConfig | None:
        hook = self.debugger_hook_config
        if not isinstance(hook, DebuggerHookConfig | bool | None):
            raise ConfigError(
                f"debugger_hook_config is a {type(hook).__name__}. Give a tensortap.sdk.DebuggerHookConfig, None "
                "for the health record, or False to record nothing."
            )
        return None if hook is False else hook if isinstance(hook, DebuggerHookConfig) else DebuggerHookConfig()

    def _check_settings(self) -> None:
        """What can be checked without a network, and before the script exists."""
        backends.check_instance_type(self.instance_type)
        if self.instance_count not in (None, 1):
            raise ConfigError(f"instance_count is {self.instance_count!r}, but a job runs on one host. Use 1.")
        if not isinstance(self.max_run, int | float) or not self.max_run > 0:
            raise ConfigError(f"max_run is {self.max_run!r}. Give a number of seconds above 0.")
        in_container = self.instance_type != "process"
        if in_container and not (self.image_uri or self._framework):
            raise ConfigError('An Estimator needs an image_uri. Give one, use PyTorch, or set instance_type="process".')
        if self.entry_point is None and not (in_container and self.image_uri):
            raise ConfigError("entry_point is missing. Name the script to run.")
        if hook := self._hook():
            debug_document(hook, rule_entries(self.rules))
        elif self.rules:
            raise ConfigError("Rules need a trial, but debugger_hook_config is False. Remove one or the other.")

    def _plan(self, inputs: Location | Mapping[str, Location] | None, job_name: str | None) -> JobPlan:
        self._check_settings()
        source, program = plan_source(self.entry_point, self.source_dir)
        base = self.base_job_name or os.path.splitext(os.path.basename(program or "job"))[0]
        name = new_job_name(base) if job_name is None else check_job_name(job_name)
        output, hook = locate(self.output_path or DEFAULT_OUTPUT), self._hook()
        ours: dict[str, Any] = {names.JOB_NAME: name, names.MAX_RUN: self.max_run}
        if program:
            ours[names.PROGRAM] = program
        if self.arguments:
            ours[names.ARGUMENTS] = [str(argument) for argument in self.arguments]
        return JobPlan(
            name=name,
            instance_type=self.instance_type,
            framework=self._framework,
            image=self.image_uri,
            source=source,
            dependencies=[existing(path, "A dependency") for path in self.dependencies],
            hyperparameters=names.encode({**{str(k): v for k, v in self._hyperparameters.items()}, **ours}),
            environment=plan_environment(self.environment or {}),
            channels=plan_channels(inputs),
            output=f"{output}/{name}/output",
            trial=f"{locate(hook.s3_output_path or output)}/{name}/debug-output" if hook else None,
            debug=debug_document(hook, rule_entries(self.rules)) if hook else None,
            container_trial=hook.container_local_output_path if hook else None,
        )


def _refuse(arguments: Mapping[str, Any], taker: Any) -> None:
    signatures = [taker, Estimator] if isinstance(taker, type) else [taker]
    known = {name for one in signatures for name in inspect.signature(one).parameters} - {"unsupported", "kwargs"}
    for name, value in arguments.items():
        if name not in _HARMLESS or (value and value != _HARMLESS[name]):
            hint = "" if name in _HARMLESS else did_you_mean(name, known)
            raise ConfigError(
                f"{taker.__name__}() does not support the argument {name!r}.{hint} "
                f"Remove it, or use one of {', '.join(sorted(known))}."
            )
