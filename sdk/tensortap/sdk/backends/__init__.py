"""Back ends carry a job plan out. `instance_type` picks one; each is imported only when it is used."""

from __future__ import annotations

from importlib import import_module

from tensortap.core.errors import ConfigError, did_you_mean
from tensortap.sdk.job import TrainingJob
from tensortap.sdk.plan import JobPlan

_MODULES = {"process": "process", "local": "container", "local_gpu": "container"}


def check_instance_type(instance_type: str) -> None:
    if instance_type not in _MODULES:
        cloud = " Jobs on SageMaker itself are not supported." if str(instance_type).startswith("ml.") else ""
        raise ConfigError(
            f"instance_type is {instance_type!r}.{cloud or did_you_mean(str(instance_type), _MODULES)} "
            'Use "process" to run in this Python environment, or "local" to run in Docker.'
        )


def start(plan: JobPlan) -> TrainingJob:
    job: TrainingJob = import_module(f"{__name__}.{_MODULES[plan.instance_type]}").start(plan)
    return job
