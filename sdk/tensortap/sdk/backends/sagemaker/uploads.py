"""The files that a job on SageMaker needs from this machine."""

from __future__ import annotations

import os
from pathlib import Path

from tensortap.containers.contract.layout import Layout
from tensortap.containers.contract.transfer import pack
from tensortap.containers.images.kit import pack_kit
from tensortap.containers.messages import say
from tensortap.containers.supervisor.rules.webhook_variables import without_webhooks
from tensortap.core.errors import ConfigError
from tensortap.core.stores import FolderStore, is_s3
from tensortap.sdk.backends.sagemaker.request import KIT, S3Inputs
from tensortap.sdk.backends.source import copy_code, files_below
from tensortap.sdk.debugger.config_files import config_files
from tensortap.sdk.plan import JobPlan


def files_to_upload(plan: JobPlan, places: S3Inputs, scratch: Path) -> dict[str, Path]:
    """The local file for each s3:// path. Those that have to be made are made in `scratch`."""
    files: dict[str, Path] = {}
    if places.source and places.source != plan.source:
        (code := scratch / "code").mkdir()
        copy_code(plan, code)
        files[places.source] = scratch / "source.tar.gz"
        with files[places.source].open("wb") as file:
            pack(file, sorted(code.iterdir()))
    if plan.source:
        files[f"{places.own_files}{KIT}"] = scratch / KIT
        pack_kit(scratch / KIT)
    if plan.debug and plan.trial:
        own_files = FolderStore(str(scratch / "carried"))
        spool = plan.container_trial or Layout().spool.as_posix()
        for name, data in config_files(without_webhooks(plan.debug), spool, plan.trial).items():
            own_files.put(name, data)
            files[f"{places.own_files}{name}"] = Path(own_files.path(name))
    for name, path in plan.channels.items():
        if not is_s3(path):
            files |= {f"{places.channels[name]}{key}": file for key, file in data_files(path).items()}
    return files


def data_files(path: str) -> dict[str, Path]:
    """The files of a local folder or file that is about to be uploaded, by their keys."""
    files = {os.path.basename(path): Path(path)} if os.path.isfile(path) else files_below(path)
    if not files:
        raise ConfigError(f"{path} holds no file, and SageMaker refuses an empty channel. Check the path.")
    megabytes = sum(file.stat().st_size for file in files.values()) / 1e6
    say(f"Uploading {len(files)} file(s), {megabytes:.1f} MB, of {path}")
    return files
