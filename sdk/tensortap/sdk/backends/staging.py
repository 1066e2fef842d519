"""Lays out a job's /opt/ml in a folder on this machine, as SageMaker does on its own."""

from __future__ import annotations

import os
from pathlib import Path

from tensortap.containers.contract import hyperparameters as names
from tensortap.containers.contract.hosts import Hosts
from tensortap.containers.contract.layout import CHANNELS, HYPERPARAMETERS, RESOURCES, Layout
from tensortap.containers.contract.transfer import download
from tensortap.core import environment
from tensortap.core.stores import FolderStore, is_s3, open_store
from tensortap.sdk.backends.source import copy_code
from tensortap.sdk.debugger.config_files import config_files
from tensortap.sdk.inputs import local_channel_configs
from tensortap.sdk.plan import JobPlan


def stage(plan: JobPlan, layout: Layout) -> None:
    """Brings the code and the S3 channels. The job has a copy of the code, so it can be edited meanwhile."""
    for folder in (layout.code, layout.model, layout.spool, layout.checkpoints, *map(layout.channel, plan.channels)):
        folder.mkdir(parents=True)
    copy_code(plan, layout.code)
    for name, path in plan.channels.items():
        if is_s3(path):
            download(path, layout.channel(name))
    if plan.checkpoints and not is_s3(plan.checkpoints):
        os.makedirs(plan.checkpoints, exist_ok=True)
    elif plan.checkpoints and open_store(plan.checkpoints).list(""):
        download(plan.checkpoints, layout.checkpoints)


def local_channels(plan: JobPlan, layout: Layout) -> dict[Path, str]:
    """Local data is not copied. This gives each folder or file by the place where the job expects it."""
    return {
        layout.channel(name) / ("" if os.path.isdir(path) else os.path.basename(path)): path
        for name, path in plan.channels.items()
        if not is_s3(path)
    }


def trial_folder(plan: JobPlan, layout: Layout) -> str:
    """The folder on this machine that the script records to."""
    return plan.trial if plan.trial and not is_s3(plan.trial) else str(layout.spool)


def checkpoint_folder(plan: JobPlan, layout: Layout) -> str:
    return plan.checkpoints if plan.checkpoints and not is_s3(plan.checkpoints) else str(layout.checkpoints)


def variables(plan: JobPlan) -> dict[str, str]:
    ours = {"TRAINING_JOB_NAME": plan.name, **({} if plan.trial else {environment.DISABLE: "1"})}
    return {**encryption(plan), **plan.environment, **ours}


def encryption(plan: JobPlan) -> dict[str, str]:
    """The variable that has a process write to S3 under the job's `output_kms_key`."""
    key = plan.cloud.get("output_kms_key")
    return {environment.KMS_KEY: key} if key else {}


def write_configs(plan: JobPlan, layout: Layout, hosts: Hosts, trial: str, checkpoints: str) -> None:
    """Writes the files of /opt/ml/input/config. `trial` and `checkpoints` are paths as the script sees them."""
    paths = {names.TRIAL: plan.trial, names.CHECKPOINTS: checkpoints}
    layout.write_config(HYPERPARAMETERS, {**plan.hyperparameters, **names.encode(paths)})
    layout.write_config(CHANNELS, local_channel_configs(plan))
    resources = {"current_host": hosts.current, "hosts": hosts.names, "network_interface_name": hosts.interface}
    layout.write_config(RESOURCES, {**resources, "current_instance_type": plan.instance_type})
    if plan.trial and plan.debug:
        for name, data in config_files(plan.debug, trial, plan.trial).items():
            FolderStore(str(layout.config)).put(name, data)
