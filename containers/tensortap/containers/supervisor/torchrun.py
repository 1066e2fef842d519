"""Starts a script's workers with torchrun, on each host of the job."""

from __future__ import annotations

import dataclasses

from tensortap.containers.contract import hyperparameters as names
from tensortap.containers.contract.hosts import Hosts
from tensortap.containers.contract.hyperparameters import Hyperparameters
from tensortap.containers.contract.variables import gpu_count
from tensortap.containers.supervisor.child import Command

#: How long the hosts wait for each other. SageMaker may start them minutes apart.
_MEETING_SECONDS = 900


def uses_torchrun(given: Hyperparameters) -> bool:
    return given.is_on(names.TORCH_DISTRIBUTED) or given.is_on(names.PYTORCH_DDP)


def under_torchrun(script: Command, given: Hyperparameters, hosts: Hosts, grace: float) -> Command:
    # The spelling with underscores is the one that every version of torchrun takes.
    options = {
        "nnodes": len(hosts.names),
        "node_rank": hosts.rank,
        "nproc_per_node": given.all.get(names.PROCESSES) or gpu_count() or 1,
        "master_addr": hosts.names[0] if hosts.several else "127.0.0.1",
        "master_port": hosts.master_port,
        "rdzv_conf": f"timeout={_MEETING_SECONDS}",
    }
    launcher = (script.python, "-m", "torch.distributed.run", *(f"--{name}={value}" for name, value in options.items()))
    # torchrun would take `--n` for a short form of its own options, and it expands arguments as templates.
    arguments = (*launcher, "--no_python", "--", *(part.replace("$", "$$") for part in script.arguments))
    variables = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(max(int(grace) - 5, 1)), **script.variables}
    return dataclasses.replace(script, arguments=arguments, variables=variables)
