"""Lays out a job's /opt/ml in a folder on this machine, as SageMaker does on its own."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from tensortap.containers import hyperparameters as names
from tensortap.containers.layout import CHANNELS, HYPERPARAMETERS, RESOURCES, Layout
from tensortap.containers.transfer import download, unpack
from tensortap.core import environment
from tensortap.core.errors import ConfigError
from tensortap.core.stores import FolderStore, is_s3
from tensortap.sdk.carrying import config_files
from tensortap.sdk.plan import DEFAULT_OUTPUT, JobPlan

_NEVER_CODE = {".git", "__pycache__", DEFAULT_OUTPUT}


def stage(plan: JobPlan, layout: Layout) -> None:
    """Brings the code and the S3 channels. The job has a copy of the code, so it can be edited meanwhile."""
    for folder in (layout.code, layout.model, layout.spool, layout.checkpoints, *map(layout.channel, plan.channels)):
        folder.mkdir(parents=True)
    if plan.source and os.path.isdir(plan.source):
        _copy(plan.source, layout.code, plan)
    elif plan.source and os.path.basename(plan.source) != names.Hyperparameters(plan.hyperparameters).text(
        names.PROGRAM
    ):
        unpack(plan.source, layout.code)
    elif plan.source:
        _copy(plan.source, layout.code / os.path.basename(plan.source), plan)
    for path in plan.dependencies:
        _copy(path, layout.code / os.path.basename(path), plan)
    for name, path in plan.channels.items():
        if is_s3(path):
            download(path, layout.channel(name))


def _copy(source: str, target: Path, plan: JobPlan) -> None:
    # Earlier jobs' results are not code, and the job's own folder must not be copied into itself.
    results = {str(Path(path).parents[1]) for path in (plan.output, plan.trial) if path}
    results.update(map(str, target.parents))

    def left_out(folder: str, members: list[str]) -> list[str]:
        paths = {name: os.path.join(folder, name) for name in members}
        return [
            name
            for name, path in paths.items()
            if name in _NEVER_CODE
            or path in results
            or os.path.exists(os.path.join(path, "pyvenv.cfg"))
            or not (os.path.isfile(path) or os.path.isdir(path))
        ]

    try:
        if os.path.isdir(source):
            shutil.copytree(source, target, ignore=left_out, dirs_exist_ok=True)
            for folder, _, _ in os.walk(target):
                os.chmod(folder, 0o755)  # a read-only source would give a copy that cannot be used or removed
        else:
            shutil.copy(source, target)
    except OSError as error:
        raise ConfigError(f"Cannot copy {source} for the job: {error}. Check it, and the disk of {target}.") from None


def local_channels(plan: JobPlan, layout: Layout) -> dict[Path, str]:
    """Local data is not copied. This gives each folder or file by the place where the job expects it."""
    return {
        layout.channel(name) / ("" if os.path.isdir(path) else os.path.basename(path)): path
        for name, path in plan.channels.items()
        if not is_s3(path)
    }


def trial_folder(plan: JobPlan, layout: Layout) -> str:
    """Where on this machine the script writes."""
    return plan.trial if plan.trial and not is_s3(plan.trial) else str(layout.spool)


def variables(plan: JobPlan) -> dict[str, str]:
    return {**plan.environment, "TRAINING_JOB_NAME": plan.name, **({} if plan.trial else {environment.DISABLE: "1"})}


def write_configs(plan: JobPlan, layout: Layout, host: str, trial: str) -> None:
    """`host` and `trial` are as the script sees them."""
    layout.write_config(HYPERPARAMETERS, plan.hyperparameters)
    layout.write_config(CHANNELS, {name: {"TrainingInputMode": "File"} for name in plan.channels})
    resources = {"current_host": host, "hosts": [host], "current_instance_type": plan.instance_type}
    layout.write_config(RESOURCES, {**resources, "network_interface_name": "lo"})
    if plan.trial and plan.debug:
        for name, data in config_files(plan.debug, trial, plan.trial).items():
            FolderStore(str(layout.config)).put(name, data)
