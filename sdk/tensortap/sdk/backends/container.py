"""instance_type="local": the job runs in a container on this machine's Docker engine."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path

from tensortap.containers.build import build_image
from tensortap.containers.engine import connect, has_image, pull_if_missing
from tensortap.containers.frameworks import find_framework
from tensortap.containers.layout import OPT_ML, Layout
from tensortap.containers.messages import say
from tensortap.containers.signals import Signals
from tensortap.core.errors import ConfigError
from tensortap.core.stores import is_s3
from tensortap.sdk.backends import local, runner, staging
from tensortap.sdk.docker_run import HOST, ContainerSpec, run_container
from tensortap.sdk.job import TrainingJob
from tensortap.sdk.plan import JobPlan


def start(plan: JobPlan) -> TrainingJob:
    if plan.container_trial and not os.path.isabs(plan.container_trial):
        raise ConfigError(f"container_local_output_path is {plan.container_trial!r}. Give an absolute path.")
    return local.start(dataclasses.replace(plan, image=_ready_image(plan)), __name__)


def _ready_image(plan: JobPlan) -> str:
    with connect() as client:
        if plan.image:
            pull_if_missing(client, plan.image)
            return plan.image
        # Our images are in no registry, so one of that name there would be a stranger's.
        framework = find_framework(str(plan.framework))
        if not has_image(client, framework.tag):
            say(f"Building {framework.tag}, as `tensortap build {framework.name}` does. This takes minutes, once.")
            build_image(framework, say)
        return framework.tag


def _execute(plan: JobPlan, layout: Layout, signals: Signals) -> int:
    def inside(path: Path) -> str:
        return str(OPT_ML / path.relative_to(layout.root))

    # One by one, so that an image's own /opt/ml/code shows when the job brings none.
    folders = [layout.input, layout.model, layout.output, layout.checkpoints, *([layout.code] if plan.source else [])]
    mounts = {inside(folder): str(folder) for folder in folders}
    for place, outside in staging.local_channels(plan, layout).items():
        if os.path.isfile(outside):
            place.touch()  # or the engine would make the mount point, as root
        mounts[inside(place)] = outside
    trial = plan.container_trial or inside(layout.spool)
    if plan.trial:
        mounts[trial] = staging.trial_folder(plan, layout)
        os.makedirs(mounts[trial], exist_ok=True)
    staging.write_configs(plan, layout, HOST, trial)
    spec = ContainerSpec(
        name=plan.name,
        image=str(plan.image),
        program="tensortap" if plan.source else None,
        arguments=["train"],
        mounts=mounts,
        variables=staging.variables(plan),
        aws=any(is_s3(path or "") for path in (plan.trial, plan.output, *plan.channels.values())),
        gpus=plan.instance_type == "local_gpu",
    )
    return run_container(spec.reaching(plan.rules), signals)


if __name__ == "__main__":
    runner.main(_execute)
