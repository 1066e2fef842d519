"""Prepares a SageMaker instance for a job on several hosts or GPUs, as the entry points of AWS's images do.

Our `train` replaces those entry points.
"""

from __future__ import annotations

import os
import socket
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from tensortap.containers.contract.hosts import Hosts
from tensortap.containers.messages import say
from tensortap.core.errors import ConfigError

#: In AWS's images: the source of a gethostname() that returns PLACEHOLDER_HOSTNAME.
HOSTNAME_SOURCE = Path("/changehostname.c")
#: The instance types on which SageMaker's SDK uses the Elastic Fabric Adapter (EFA), with and without remote DMA.
_EFA_WITH_RDMA = ("ml.p4d.24xlarge", "ml.p4de.24xlarge", "ml.p5.48xlarge", "ml.p5e.48xlarge", "ml.trn1.32xlarge")
_EFA = (*_EFA_WITH_RDMA, "ml.g4dn.8xlarge", "ml.g4dn.12xlarge", "ml.g5.48xlarge", "ml.p3dn.24xlarge")
_DNS_SECONDS = 900


def nccl_variables(instance_type: str, hosts: Hosts) -> dict[str, str]:
    """Defaults for NCCL and libfabric."""
    variables = {"NCCL_DEBUG": "WARN", "NCCL_IB_DISABLE": "1", "NCCL_SOCKET_IFNAME": hosts.interface}
    if hosts.several:  # NCCL tells hosts apart by their names, and SageMaker may give all containers the same one
        variables["NCCL_HOSTID"] = hosts.current
    if instance_type in _EFA:
        variables |= {"FI_PROVIDER": "efa", "NCCL_PROTO": "simple"}
    if instance_type in _EFA_WITH_RDMA:
        variables |= {"FI_EFA_USE_DEVICE_RDMA": "1", "RDMAV_FORK_SAFE": "1"}
    return variables


def hostname_variables(hosts: Hosts, scratch: Path) -> dict[str, str]:
    """Makes gethostname() give the name by which the other hosts reach this one, if the image has the means."""
    if not HOSTNAME_SOURCE.is_file() or socket.gethostname() == hosts.current:
        return {}
    library = scratch / "libchangehostname.so"
    name = f'-DPLACEHOLDER_HOSTNAME="{hosts.current}"'
    try:
        subprocess.run(["gcc", "-shared", "-fPIC", "-w", name, "-o", library, HOSTNAME_SOURCE], check=True, timeout=120)
    except (OSError, subprocess.SubprocessError) as error:
        say(f"The script sees the host name {socket.gethostname()}, not {hosts.current}: {error}")
        return {}
    return {"LD_PRELOAD": ":".join(filter(None, (str(library), os.environ.get("LD_PRELOAD"))))}


def await_hosts(hosts: Hosts, give_up: Callable[[], bool]) -> None:
    """Waits until every host's name resolves. SageMaker may start them minutes apart."""
    deadline = time.monotonic() + _DNS_SECONDS
    for name in hosts.names if hosts.several else ():
        while not (_resolves(name) or give_up()):
            if time.monotonic() > deadline:
                raise ConfigError(f"The host {name} was not found in {_DNS_SECONDS} s. Check the VPC's DNS settings.")
            time.sleep(0.5)


def _resolves(name: str) -> bool:
    try:
        socket.gethostbyname(name)
    except OSError:
        return False
    return True
