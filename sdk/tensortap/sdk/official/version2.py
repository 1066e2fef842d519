"""Support for version 2's estimators."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tensortap.containers.contract.hyperparameters import Hyperparameters
from tensortap.containers.launchers import MPI_DISTRIBUTIONS, asked_distribution
from tensortap.core.stores import is_s3
from tensortap.sdk.debugger.official_objects import is_official
from tensortap.sdk.inputs import named_inputs
from tensortap.sdk.official.job import Launch, OfficialJob

_NO_DEBUGGER_SERVICE = {"debugger_hook_config": False, "rules": None, "profiler_config": None, "disable_profiler": True}


def own_settings(estimator: Any) -> tuple[Any, list[Any]]:
    return estimator.debugger_hook_config or None, list(estimator.rules or ())


def overrides(base: Any, prepare: Callable[[Launch], OfficialJob]) -> dict[str, Any]:
    jobs: list[OfficialJob] = []

    def fit(
        self: Any,
        inputs: Any = None,
        wait: bool = True,
        logs: Any = "All",
        job_name: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        job = prepare(_launch(self, self._get_or_create_name(job_name)))
        jobs[:] = [job]
        with job.launching(wait):
            channels = {name: path if is_s3(path) else f"file://{path}" for name, path in job.channels.items()}
            variables = {**(self.environment or {}), **job.variables}
            ours = {"environment": variables, "container_entry_point": job.entry_point}
            with _with_settings(self, **_NO_DEBUGGER_SERVICE, **ours):
                try:
                    return base.fit(self, {**named_inputs(inputs), **channels}, wait, logs, job.name, *args, **kwargs)
                finally:
                    if self.latest_training_job and self.latest_training_job.name == job.name:
                        self.latest_training_job.rule_job_summary = job.rule_statuses

    def latest_job_debugger_artifacts_path(self: Any) -> Any:
        return jobs[0].trial if jobs else base.latest_job_debugger_artifacts_path(self)

    paths = ("latest_job_debugger_artifacts_path", "latest_job_profiler_artifacts_path")
    return {"fit": fit, **dict.fromkeys(paths, latest_job_debugger_artifacts_path)}


def _launch(estimator: Any, name: str) -> Launch:
    session = estimator.sagemaker_session
    hosts = estimator.instance_count or sum(group.instance_count for group in estimator.instance_groups or ())
    distribution = Hyperparameters(estimator.hyperparameters() or {}) if hosts > 1 else Hyperparameters({})
    return Launch(
        name=name,
        session=session,
        local=bool(session.local_mode),
        image=None if is_official(estimator, "AlgorithmEstimator") else estimator.training_image_uri(),
        entry_point=estimator.container_entry_point or (),
        has_script=bool(estimator.entry_point) and not estimator.container_arguments,
        mpi=asked_distribution(distribution, MPI_DISTRIBUTIONS),
        isolated=bool(estimator.enable_network_isolation()),
        output=estimator.output_path,
        kms_key=estimator.output_kms_key,
    )


@contextmanager
def _with_settings(estimator: Any, **settings: Any) -> Iterator[None]:
    before = {name: getattr(estimator, name) for name in settings}
    vars(estimator).update(settings)
    try:
        yield
    finally:
        vars(estimator).update(before)
