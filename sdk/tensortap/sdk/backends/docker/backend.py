"""instance_type="local": the job runs in a container for each host, on this machine's Docker engine."""

from __future__ import annotations

import dataclasses
import os
import shutil
from pathlib import Path

from tensortap.containers.contract.hosts import Hosts, host_names
from tensortap.containers.contract.layout import Layout
from tensortap.containers.images.build import build_image
from tensortap.containers.images.engine import connect, has_image, pull_if_missing
from tensortap.containers.messages import say
from tensortap.containers.supervisor.signals import Signals
from tensortap.core.stores import is_s3
from tensortap.sdk.backends import Backend, local, runner, staging, tensorboard
from tensortap.sdk.backends.docker.any_image import with_tensortap
from tensortap.sdk.backends.docker.resources import parse_gpus
from tensortap.sdk.backends.docker.results import gather
from tensortap.sdk.backends.docker.run import run_containers
from tensortap.sdk.backends.docker.spec import ContainerSpec
from tensortap.sdk.job import TrainingJob
from tensortap.sdk.plan import JobPlan


class DockerBackend(Backend):
    def start(self, plan: JobPlan) -> TrainingJob:
        gpus = "all" if plan.gpus is None and plan.instance_type == "local_gpu" else plan.gpus
        plan = dataclasses.replace(plan, gpus=gpus)
        return local.start(dataclasses.replace(plan, image=_ready_image(plan)), __name__, self.session)


def _ready_image(plan: JobPlan) -> str:
    with connect() as client:
        if plan.image:
            pull_if_missing(client, plan.image)
            return plan.image
        # Our images are in no registry, so one of that name there would be a stranger's.
        framework = plan.own_image(cuda=bool(parse_gpus(plan.gpus)))
        if not has_image(client, framework.tag):
            say(f"Building {framework.tag}, as `{framework.build_command}` does. This takes minutes, once.")
            build_image(framework, say)
        return framework.tag


def _execute(plan: JobPlan, layout: Layout, signals: Signals) -> int:
    with tensorboard.delivered(plan) as board:
        return _run(plan, layout, signals, board)


def _run(plan: JobPlan, layout: Layout, signals: Signals, board: str | None) -> int:
    names = tuple(host_names(plan.hosts))
    folder = layout.root.parent
    layouts = {name: Layout(folder / name) for name in names} | {names[0]: layout}
    common = ContainerSpec(
        name=plan.name,
        image=str(plan.image),
        program="tensortap" if plan.source else None,
        arguments=["train"],
        mounts={},
        variables=staging.variables(plan),
        aws=any(is_s3(path or "") for path in (plan.trial, plan.output, *plan.channels.values())),
        read_only=frozenset(map(str, staging.local_channels(plan, Layout()))),
        gpus=plan.gpus,
        shm_size=plan.shm_size,
    )
    common = with_tensortap(common.with_rule_access(plan.rules), folder / "kit")
    specs = []
    for name, own in layouts.items():
        mounts = _lay_out(plan, own, layout, Hosts(names, name, "eth0" if plan.hosts > 1 else "lo"))
        if board:
            mounts[plan.container_tensorboard] = board
            told = tensorboard.announce(plan, own, plan.container_tensorboard, Layout())
            common = dataclasses.replace(common, variables={**common.variables, **told})
            if (point := Path(plan.container_tensorboard)).is_relative_to(Layout().output):
                (own.output / point.relative_to(Layout().output)).mkdir(parents=True)  # or the engine would, as root
        specs.append(dataclasses.replace(common, host=name, mounts={**common.mounts, **mounts}))
    return gather(layouts, run_containers(specs, signals))


def _lay_out(plan: JobPlan, own: Layout, first: Layout, hosts: Hosts) -> dict[str, str]:
    """Gives a host's mounts. The hosts share the first one's data and checkpoints, and a trial that is a folder."""
    inside = Layout()
    if own != first:
        shutil.copytree(first.code, own.code)
        for folder in (own.model, own.spool, *map(own.channel, plan.channels)):
            folder.mkdir(parents=True)
    # One by one, so that an image's own /opt/ml/code shows when the job brings none.
    folders = {inside.input: own.input, inside.model: own.model, inside.output: own.output}
    folders |= {inside.code: own.code} if plan.source else {}
    folders |= {inside.channel(name): first.channel(name) for name in plan.channels if own != first}
    mounts = {str(path): str(outside) for path, outside in folders.items()}
    for place, outside in staging.local_channels(plan, first).items():
        if os.path.isfile(outside):
            place.touch()  # or the engine would make the mount point, as root
        mounts[str(inside.root / place.relative_to(first.root))] = outside
    trial = plan.container_trial or str(inside.spool)
    if plan.trial:
        mounts[trial] = staging.trial_folder(plan, own)
        os.makedirs(mounts[trial], exist_ok=True)
    checkpoints = plan.container_checkpoints or str(inside.checkpoints)
    mounts[checkpoints] = staging.checkpoint_folder(plan, first)
    staging.write_configs(plan, own, hosts, trial, checkpoints)
    return mounts


if __name__ == "__main__":
    runner.main(_execute)
