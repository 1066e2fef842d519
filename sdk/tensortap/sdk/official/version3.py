"""Support for version 3's `ModelTrainer`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any

from tensortap.containers.contract.hyperparameters import PROGRAM
from tensortap.core.errors import ConfigError
from tensortap.sdk.debugger.official_objects import is_official
from tensortap.sdk.official.job import Launch, OfficialJob

#: While `train` runs: what to leave when it ends, and whether it waits.
_training: ContextVar[tuple[ExitStack, bool] | None] = ContextVar("training", default=None)


def own_settings(trainer: Any) -> tuple[Any, list[Any]]:
    if not hasattr(trainer, "_create_training_job_args"):
        raise ConfigError("add_debugger does not know this version of ModelTrainer. Install the one in docs/images.md.")
    return None, []


def overrides(base: Any, prepare: Callable[[Launch], OfficialJob]) -> dict[str, Any]:
    def train(
        self: Any, input_data_config: Any = None, wait: Any = True, logs: Any = True, dry_run: bool = False
    ) -> Any:
        with ExitStack() as following:
            following.callback(_training.reset, _training.set(None if dry_run else (following, bool(wait))))
            return base.train(self, input_data_config, wait, logs, dry_run)

    def _create_training_job_args(self: Any, *args: Any, **kwargs: Any) -> Any:
        """The trainer names its job here, and nowhere sooner."""
        request = base._create_training_job_args(self, *args, **kwargs)
        if training := _training.get():
            following, wait = training
            job = prepare(_launch(self, request))
            following.enter_context(job.launching(wait))
            given = request["input_data_config"] or []
            groups = self._resolve_managed_channel_instance_groups(given)
            ours = [self.create_input_data_channel(*item, instance_group_names=groups) for item in job.channels.items()]
            request["input_data_config"] = [*given, *ours]
            request["environment"] = {**(request["environment"] or {}), **job.variables}
            if job.entry_point:
                request["algorithm_specification"].container_entrypoint = job.entry_point
        return request

    return {"train": train, "_create_training_job_args": _create_training_job_args}


def _launch(trainer: Any, request: dict[str, Any]) -> Launch:
    def text(value: Any) -> str | None:
        return value if isinstance(value, str) else None  # the SDK has a class of its own for what is not set

    output = request["output_data_config"]
    algorithm = request["algorithm_specification"]
    several_hosts = (trainer.compute.instance_count or 1) > 1
    return Launch(
        name=request["training_job_name"],
        session=trainer.sagemaker_session,
        local=trainer.training_mode.name == "LOCAL_CONTAINER",
        image=text(algorithm.training_image),
        entry_point=algorithm.container_entrypoint or (),
        has_script=PROGRAM in (request["hyper_parameters"] or {}),
        mpi="MPI" if several_hosts and is_official(trainer.distributed, "MPI") else None,
        isolated=request["enable_network_isolation"] is True,
        output=text(getattr(output, "s3_output_path", None)),
        kms_key=text(getattr(output, "kms_key_id", None)),
    )
