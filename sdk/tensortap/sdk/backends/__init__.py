"""Back ends run job plans. `instance_type` selects one, and only that one is imported."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pkgutil import resolve_name
from typing import Any

from tensortap.containers.images.frameworks import find_framework
from tensortap.core.errors import ConfigError, did_you_mean
from tensortap.sdk.backends.cloud import CloudSettings
from tensortap.sdk.job import TrainingJob
from tensortap.sdk.plan import DEFAULT_OUTPUT, JobPlan

#: By a pattern for `instance_type`: the back end's class in this package, and where it runs a job.
BACKENDS = {
    "process": ("process:ProcessBackend", "in this Python environment"),
    "local": ("docker.backend:DockerBackend", "in Docker"),
    "local_gpu": ("docker.backend:DockerBackend", "in Docker with GPUs"),
    "ml.*": ("sagemaker.backend:SageMakerBackend", 'on SageMaker, as in "ml.g5.xlarge"'),
}


@dataclass(frozen=True, kw_only=True)
class JobSettings:
    """The arguments of an estimator that a back end may refuse. `outputs` has each output path by its argument."""

    instance_type: str
    hosts: int
    max_run: float
    outputs: Mapping[str, object]
    cloud: CloudSettings
    has_gpus: bool


class Backend(ABC):
    """A place to run jobs. `session` is the estimator's `sagemaker_session`."""

    uses_image = True

    def __init__(self, session: Any = None) -> None:
        self.session = session

    def validate(self, settings: JobSettings) -> None:  # noqa: B027
        """Raises `ConfigError` for settings that cannot run here. It starts and uploads nothing."""

    def default_output(self) -> str:
        return DEFAULT_OUTPUT

    def default_image(self, settings: JobSettings, framework: str, version: str | None, python: str | None) -> str:
        """The image of a job that names none. `python` is the estimator's `py_version`."""
        return find_framework(framework).variant(version, python, settings.has_gpus).tag

    @abstractmethod
    def start(self, plan: JobPlan) -> TrainingJob:
        """Puts the plan's files under /opt/ml and starts `train`."""

    def attach(self, job_name: str) -> TrainingJob | None:
        """Finds a job that another process started. Returns None if this back end cannot look jobs up."""
        return None


def find_backend(instance_type: str, session: object = None) -> Backend:
    for pattern, (name, _) in BACKENDS.items():
        if fnmatchcase(str(instance_type), pattern):
            backend: Backend = resolve_name(f"{__name__}.{name}")(session)
            return backend
    choices = "; ".join(f'"{pattern}" to run {place}' for pattern, (_, place) in BACKENDS.items())
    raise ConfigError(f"instance_type is {instance_type!r}.{did_you_mean(str(instance_type), BACKENDS)} Use {choices}.")


def find_job(name: str, session: object = None) -> TrainingJob:
    """Asks each back end for the job, in the order of the table."""
    for pattern in BACKENDS:
        if job := find_backend(pattern, session).attach(name):
            return job
    raise ConfigError(f"No back end has a job {name!r}. Check the name.")
