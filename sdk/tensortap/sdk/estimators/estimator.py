"""The estimator: checks its arguments, plans a job, and hands it to a back end."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields, replace
from typing import Any, ClassVar, NoReturn

from tensortap.containers.contract import hyperparameters as names
from tensortap.core.errors import ConfigError
from tensortap.core.printed_metrics import DEFINITIONS, MetricPatterns
from tensortap.sdk.backends import Backend, JobSettings, find_backend, find_job
from tensortap.sdk.backends.cloud import ISOLATION_REASON, CloudSettings
from tensortap.sdk.backends.docker.resources import parse_gpus, parse_shm_size
from tensortap.sdk.backends.identity import use_session_for
from tensortap.sdk.debugger.configs import (
    DebuggerHookConfig,
    TensorBoardOutputConfig,
    debug_document,
)
from tensortap.sdk.debugger.official_objects import is_official
from tensortap.sdk.debugger.profiler import RUNNING_JOB, ProfilerConfig, hook_with_profiler
from tensortap.sdk.debugger.rules import ProfilerRule, Rule, rule_entries
from tensortap.sdk.estimators.arguments import other_arguments
from tensortap.sdk.estimators.attached import attributes_of
from tensortap.sdk.inputs import MODEL_CONTENT_TYPE, Inputs, TrainingInput, named_inputs, plan_channels
from tensortap.sdk.job import JobFailed, TrainingJob
from tensortap.sdk.plan import (
    TENSORBOARD_IN_CONTAINER,
    JobPlan,
    Location,
    check_count,
    check_job_name,
    commit_hyperparameters,
    distribution_hyperparameters,
    existing,
    locate,
    new_job_name,
    plan_environment,
    plan_source,
)
from tensortap.sdk.session import checked_session
from tensortap.sdk.verdict import say_job_verdict


class Estimator:
    """Runs a training script under SageMaker's container contract, and records it. docs/sdk.md has each argument."""

    _framework: ClassVar[str | None] = None
    framework_version: str | None = None
    py_version: str | None = None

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
        rules: Sequence[Rule | ProfilerRule] | None = None,
        profiler_config: ProfilerConfig | None = None,
        disable_profiler: bool = False,
        tensorboard_output_config: TensorBoardOutputConfig | None = None,
        distribution: Mapping[str, Mapping[str, Any]] | None = None,
        checkpoint_s3_uri: Location | None = None,
        checkpoint_local_path: str | None = None,
        gpus: str | int | None = None,
        shm_size: str | int | None = None,
        sagemaker_session: object = None,
        volume_size: int = CloudSettings.volume_size,
        volume_kms_key: str | None = None,
        output_kms_key: str | None = None,
        tags: Mapping[str, str] | Sequence[Mapping[str, str]] | None = None,
        subnets: Sequence[str] | None = None,
        security_group_ids: Sequence[str] | None = None,
        encrypt_inter_container_traffic: bool | None = None,
        use_spot_instances: bool = False,
        max_wait: int | None = None,
        code_location: str | None = None,
        input_mode: str = CloudSettings.input_mode,
        metric_definitions: Sequence[Mapping[str, str]] | None = None,
        keep_alive_period_in_seconds: int | None = None,
        model_uri: Location | None = None,
        model_channel_name: str = "model",
        container_log_level: int | None = None,
        **others: Any,
    ) -> None:
        others = other_arguments(others, (type(self), Estimator))
        for name, value in (("dependencies", dependencies), ("arguments", arguments)):
            if not isinstance(value, list | tuple | None):
                raise ConfigError(f"{name} is {value!r}. Give a list.")
        for name, members in (("hyperparameters", hyperparameters), ("environment", environment)):
            if not isinstance(members, Mapping | None):
                raise ConfigError(f"{name} must be a dict, not a {type(members).__name__}.")
        self.image_uri = image_uri
        self.role = role
        self.instance_count = instance_count
        self.instance_type = instance_type or ("local" if image_uri or others.get("image_uri") else "process")
        self.entry_point = entry_point
        self.source_dir = source_dir
        self.dependencies = list(dependencies or ())
        self._hyperparameters = dict(hyperparameters or {})
        self.arguments = list(arguments or ())
        self.environment = dict(environment or {})
        self.output_path = output_path
        self.base_job_name = base_job_name
        self.max_run = max_run
        self.debugger_hook_config = debugger_hook_config
        self.rules = [] if rules is None else rules
        self.profiler_config = profiler_config
        self.disable_profiler = disable_profiler
        self.tensorboard_output_config = tensorboard_output_config
        self.distribution = distribution
        self.gpus = gpus
        self.shm_size = shm_size
        self.checkpoint_s3_uri = checkpoint_s3_uri
        self.checkpoint_local_path = checkpoint_local_path
        self.sagemaker_session = checked_session(sagemaker_session)
        self.tags = tags
        self.code_location = code_location
        self.volume_size = volume_size
        self.volume_kms_key = volume_kms_key
        self.output_kms_key = output_kms_key
        self.subnets = subnets
        self.security_group_ids = security_group_ids
        self.encrypt_inter_container_traffic = encrypt_inter_container_traffic
        self.use_spot_instances = use_spot_instances
        self.max_wait = max_wait
        self.input_mode = input_mode
        self.metric_definitions = metric_definitions
        self.keep_alive_period_in_seconds = keep_alive_period_in_seconds
        self.model_uri = model_uri
        self.model_channel_name = model_channel_name
        self.container_log_level = container_log_level
        for field in fields(CloudSettings):
            vars(self).setdefault(field.name, field.default)
        vars(self).update(others)
        self._not_kept: list[str] = []
        self.latest_training_job: TrainingJob | None = None
        self.jobs: list[TrainingJob] = []
        self._check_settings()

    @classmethod
    def attach(cls, training_job_name: str, sagemaker_session: object = None) -> Estimator:
        """An estimator whose latest job is one on SageMaker, running or not. It returns at once; `logs()` waits."""
        sagemaker_session = checked_session(sagemaker_session)
        job = find_job(training_job_name, sagemaker_session)
        use_session_for(job._plan.s3_paths, sagemaker_session)
        # What SageMaker took is not ours to refuse, so the settings are checked only if it is fitted again.
        estimator = cls(entry_point="attached", image_uri=job._plan.image, instance_type="process")
        estimator.sagemaker_session = sagemaker_session
        vars(estimator).update(attributes_of(job._plan))
        estimator._started(job)
        return estimator

    def hyperparameters(self) -> dict[str, Any]:
        return dict(self._hyperparameters)

    def set_hyperparameters(self, **values: Any) -> None:
        self._hyperparameters.update(values)

    def fit(
        self,
        inputs: Inputs = None,
        wait: bool = True,
        logs: bool | str = True,
        job_name: str | None = None,
        experiment_config: Mapping[str, str] | None = None,
    ) -> None:
        """Runs a job. One path as `inputs` is the channel "training". Raises `JobFailed` if the job fails.

        It ends by printing the verdict on the trial. Without `wait`, it returns, and the job outlives this process.
        """
        plan = self._plan(inputs, job_name)
        if experiment_config and not self.instance_type.startswith("ml."):
            raise ConfigError(
                "fit() does not support experiment_config on this machine, as experiments are SageMaker's."
            )
        if experiment_config:
            plan = replace(plan, cloud={**plan.cloud, "experiment_config": experiment_config})
        backend = self._backend()
        use_session_for(plan.s3_paths, backend.session)
        job = backend.start(plan)
        self._started(job)
        if wait:
            _wait_for_verdict(job, logs)

    def logs(self) -> None:
        """Prints the latest job's log until that job has ended, and then its verdict."""
        _wait_for_verdict(self._latest_job("is no log"), logs=True)

    def training_image_uri(self) -> str | None:
        """The image that a job would run in. None with instance_type="process"."""
        if not self._backend().uses_image:
            return None
        versions = (self.framework_version, self.py_version)
        return self.image_uri or self._backend().default_image(self._settings(), str(self._framework), *versions)

    @property
    def _current_job_name(self) -> str | None:
        """Private in SageMaker's SDK, but its notebooks read it."""
        return self.latest_training_job.name if self.latest_training_job else None

    @property
    def model_data(self) -> str:
        """The path of the latest job's model.tar.gz, which exists once that job has ended."""
        return self._latest_job("is no model").model_data

    def latest_job_debugger_artifacts_path(self) -> str | None:
        """The latest job's trial, for `create_trial`. None if that job records nothing."""
        return self._latest_job("is no trial")._plan.trial

    def latest_job_profiler_artifacts_path(self) -> str | None:
        """The same path: the profile is a part of the trial."""
        return self.latest_job_debugger_artifacts_path()

    def update_profiler(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Raises `ConfigError`, since a running job's profile cannot be changed."""
        raise ConfigError(RUNNING_JOB)

    enable_default_profiling = disable_profiling = update_profiler

    def latest_job_tensorboard_artifacts_path(self) -> str | None:
        """The latest job's event files, for `tensorboard --logdir`. None without a `tensorboard_output_config`."""
        return self._latest_job("are no event files")._plan.tensorboard

    def _started(self, job: TrainingJob) -> None:
        self.latest_training_job = job
        self.jobs.append(job)

    def _latest_job(self, missing: str) -> TrainingJob:
        if self.latest_training_job is None:
            raise ConfigError(f"There {missing} yet. Call fit() first.")
        return self.latest_training_job

    def _backend(self) -> Backend:
        return find_backend(self.instance_type, checked_session(self.sagemaker_session))

    def _tensorboard(self) -> TensorBoardOutputConfig | None:
        board = self.tensorboard_output_config
        if not (isinstance(board, TensorBoardOutputConfig | None) or is_official(board, "TensorBoardOutputConfig")):
            raise ConfigError(
                f"tensorboard_output_config is a {type(board).__name__}. Give a tensortap.sdk.TensorBoardOutputConfig."
            )
        return board

    def _hook(self) -> DebuggerHookConfig | None:
        return hook_with_profiler(self.debugger_hook_config, self.rules, self.profiler_config, self.disable_profiler)

    def _check_settings(self) -> None:
        """Checks the arguments, as far as that needs neither the job's files nor SageMaker."""
        backend = self._backend()
        if self._not_kept:
            raise ConfigError(
                f"The job that this estimator was attached to has {', '.join(self._not_kept)}, which a new job would "
                "lack. Make a new estimator, or use SageMaker's own with add_debugger."
            )
        if CloudSettings.of(self).enable_network_isolation:
            raise ConfigError(
                f"tensortap does not support the argument 'enable_network_isolation': {ISOLATION_REASON}. Remove it, "
                "or confine the job to a VPC with subnets and security_group_ids."
            )
        MetricPatterns(self.metric_definitions or [])
        distribution_hyperparameters(self.distribution)
        parse_gpus(self.gpus)
        parse_shm_size(self.shm_size)
        if not isinstance(self.max_run, int | float) or not self.max_run > 0:
            raise ConfigError(f"max_run is {self.max_run!r}. Give a number of seconds above 0.")
        if backend.uses_image and not (self.image_uri or self._framework):
            raise ConfigError('An Estimator needs an image_uri. Give one, use PyTorch, or set instance_type="process".')
        if self.entry_point is None and not (backend.uses_image and self.image_uri):
            raise ConfigError("entry_point is missing. Name the script to run.")
        if hook := self._hook():
            debug_document(hook, rule_entries(self.rules))
        inside = {"checkpoint_local_path": self.checkpoint_local_path}
        if board := self._tensorboard():
            locate(board.s3_output_path)
            inside["TensorBoard's container_local_output_path"] = board.container_local_output_path
        for name, path in (inside | {"container_local_output_path": hook and hook.container_local_output_path}).items():
            if path and backend.uses_image and not posixpath.isabs(path):
                raise ConfigError(f"{name} is {path!r}. Give an absolute path.")
        if self.checkpoint_local_path and not self.checkpoint_s3_uri:
            raise ConfigError("checkpoint_local_path needs a checkpoint_s3_uri. Name where the checkpoints are kept.")
        backend.validate(self._settings())

    def _settings(self) -> JobSettings:
        hook = self._hook()
        board = self._tensorboard()
        outputs = {
            "output_path": self.output_path,
            "checkpoint_s3_uri": self.checkpoint_s3_uri,
            "s3_output_path": hook and hook.s3_output_path,
            "TensorBoard's s3_output_path": board and board.s3_output_path,
        }
        return JobSettings(
            instance_type=self.instance_type,
            hosts=self._hosts(),
            max_run=self.max_run,
            outputs=outputs,
            cloud=CloudSettings.of(self),
            has_gpus=self.instance_type == "local_gpu" or bool(parse_gpus(self.gpus)),
        )

    def _inputs(self, inputs: Inputs) -> dict[str, Any]:
        named = named_inputs(inputs)
        if self.model_uri and self.model_channel_name in named:
            raise ConfigError(
                f"model_uri takes the channel {self.model_channel_name!r}. Give another model_channel_name."
            )
        if self.model_uri:
            model = TrainingInput(self.model_uri, content_type=MODEL_CONTENT_TYPE, input_mode="File")
            named[self.model_channel_name] = model
        return named

    def _hosts(self) -> int:
        return 1 if self.instance_count is None else check_count(self.instance_count, "instance_count")

    def _plan(self, inputs: Inputs, job_name: str | None) -> JobPlan:
        self._check_settings()
        source, program = plan_source(self.entry_point, self.source_dir)
        base = self.base_job_name or os.path.splitext(os.path.basename(program or "job"))[0]
        name = new_job_name(base) if job_name is None else check_job_name(job_name)
        channels, channel_settings = plan_channels(self._inputs(inputs))
        hook = self._hook()
        board = self._tensorboard()
        output = locate(self.output_path or self._backend().default_output())
        ours: dict[str, Any] = {names.JOB_NAME: name, names.MAX_RUN: self.max_run}
        if program:
            ours[names.PROGRAM] = program
        ours |= distribution_hyperparameters(self.distribution)
        if self.checkpoint_local_path:
            ours[names.CHECKPOINTS] = self.checkpoint_local_path
        if self.container_log_level is not None:
            ours[names.LOG_LEVEL] = self.container_log_level
        if self.arguments:
            ours[names.ARGUMENTS] = [str(argument) for argument in self.arguments]
        ours |= commit_hyperparameters(source)
        metrics = {DEFINITIONS: self.metric_definitions} if self.metric_definitions else {}
        return JobPlan(
            name=name,
            instance_type=self.instance_type,
            framework=self._framework,
            framework_version=self.framework_version,
            py_version=self.py_version,
            image=self.image_uri,
            source=source,
            dependencies=[existing(path, "A dependency") for path in self.dependencies],
            hyperparameters=names.encode({**{str(k): v for k, v in self._hyperparameters.items()}, **ours}),
            environment=plan_environment(self.environment or {}),
            channels=channels,
            channel_settings=channel_settings,
            output=f"{output}/{name}/output",
            trial=f"{locate(hook.s3_output_path or output)}/{name}/debug-output" if hook else None,
            debug={**debug_document(hook, rule_entries(self.rules)), **metrics} if hook else None,
            container_trial=hook.container_local_output_path if hook else None,
            tensorboard=f"{locate(board.s3_output_path)}/{name}/tensorboard-output" if board else None,
            container_tensorboard=(board and board.container_local_output_path) or TENSORBOARD_IN_CONTAINER,
            hosts=self._hosts(),
            checkpoints=locate(self.checkpoint_s3_uri) if self.checkpoint_s3_uri else None,
            container_checkpoints=self.checkpoint_local_path,
            gpus=self.gpus,
            shm_size=self.shm_size,
            cloud=asdict(CloudSettings.of(self)),
        )


def _wait_for_verdict(job: TrainingJob, logs: bool | str) -> None:
    try:
        job.wait(logs)
    except JobFailed:
        _say_verdict(job)
        raise
    _say_verdict(job)


def _say_verdict(job: TrainingJob) -> None:
    if job._plan.trial:
        say_job_verdict(job._plan.trial)
