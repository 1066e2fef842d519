"""The SM_* variables that SageMaker scripts read."""

from __future__ import annotations

import glob
import json
import os
import re
from typing import Any

from tensortap.containers.contract import hyperparameters as names
from tensortap.containers.contract.hosts import Hosts
from tensortap.containers.contract.hyperparameters import Hyperparameters
from tensortap.containers.contract.layout import CHANNELS, FILES_CHANNEL, RESOURCES, Layout
from tensortap.core.aws import region_from_environment

#: The port of each worker in TF_CONFIG, as in AWS's TensorFlow images.
_TF_WORKER_PORT = 8890


def gpu_count() -> int:
    """A container has a device file for each GPU that it was given."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    count = len(glob.glob("/dev/nvidia[0-9]*"))
    return count if visible is None else min(count, len([one for one in visible.split(",") if one not in ("", "-1")]))


def network_variables(hosts: Hosts) -> dict[str, str]:
    """The default variables with which the workers of `torch.distributed` meet, on one host too."""
    interfaces = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if hosts.several else (), hosts.interface)
    return {"MASTER_ADDR": hosts.names[0], "MASTER_PORT": str(hosts.master_port), **interfaces}


def _tf_config(hosts: Hosts) -> str:
    """The cluster for MultiWorkerMirroredStrategy: one worker on each host, of which the first is the chief."""
    workers = [f"{name}:{_TF_WORKER_PORT}" for name in hosts.names]
    task = {"index": hosts.rank, "type": "worker"}
    return json.dumps({"cluster": {"worker": workers}, "environment": "cloud", "task": task})


def sagemaker_variables(
    layout: Layout, given: Hyperparameters, place: Hosts, program: str, job_name: str
) -> dict[str, str]:
    resources = layout.read_config(RESOURCES) or {}
    channels = {name: one for name, one in (layout.read_config(CHANNELS) or {}).items() if name != FILES_CHANNEL}
    hosts = list(place.names)
    host = place.current
    # Each of these is both a variable and a member of SM_TRAINING_ENV.
    shared = {
        "current_host": host,
        "current_instance_group": "homogeneousCluster",
        "current_instance_group_hosts": hosts,
        "current_instance_type": resources.get("current_instance_type", "local"),
        "distribution_instance_groups": [],
        "framework_module": None,
        "hosts": hosts,
        "input_config_dir": str(layout.config),
        "input_data_config": channels,
        "input_dir": str(layout.input),
        "instance_groups": [],
        "instance_groups_dict": {},
        "is_hetero": False,
        "log_level": given.all.get(names.LOG_LEVEL, 20),
        "model_dir": str(layout.model),
        "module_dir": given.text(names.SUBMIT_DIRECTORY) or str(layout.code),
        "module_name": program.removesuffix(".py"),
        "network_interface_name": place.interface,
        "num_cpus": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "num_gpus": gpu_count(),
        "num_neurons": 0,
        "output_data_dir": str(layout.output / "data"),
        "output_dir": str(layout.output),
        "output_intermediate_dir": str(layout.output / "intermediate"),
        "resource_config": resources,
        "user_entry_point": program,
    }
    switches = {name: value for name, value in given.all.items() if re.fullmatch("sagemaker_.*_enabled", name)}
    folders = {name: str(layout.channel(name)) for name in channels}
    training = {
        **shared,
        "additional_framework_parameters": switches,
        "channel_input_dirs": folders,
        "hyperparameters": given.user,
        "is_master": host == hosts[0],
        "job_name": job_name,
        "master_hostname": hosts[0],
    }
    values = {
        **shared,
        "channels": sorted(channels),
        "checkpoint_dir": given.text(names.CHECKPOINTS) or str(layout.checkpoints),
        "current_host_rank": place.rank,
        "entry_script": program,
        "framework_params": switches,
        "host_count": len(hosts),
        "input_data_dir": str(layout.input / "data"),
        "master_addr": hosts[0],
        "master_port": place.master_port,
        "hps": given.user,
        "output_failure": str(layout.verdict("failed")),
        "source_dir": str(layout.code),
        "training_env": training,
        "user_args": given.arguments(),
    }
    variables = {f"SM_{name.upper()}": _text(value) for name, value in values.items()}
    for prefix, members in (("SM_CHANNEL_", folders), ("SM_HP_", given.user)):
        for name, value in members.items():
            # SageMaker keeps a hyphen, which no shell can read, so both spellings are set.
            for spelling in (name.replace("=", "_"), re.sub(r"\W", "_", name)):
                variables[prefix + spelling.upper()] = _text(value)
    if given.is_on(names.MULTI_WORKER_MIRRORED):
        variables["TF_CONFIG"] = _tf_config(place)
    region = given.text(names.REGION) or region_from_environment() or ""
    return {**variables, "TRAINING_JOB_NAME": job_name, "SAGEMAKER_JOB_NAME": job_name, "SAGEMAKER_REGION": region}


def _text(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), sort_keys=True)
