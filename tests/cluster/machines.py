"""Two hosts on this machine: network namespaces that are joined to each other and to nothing else."""

from __future__ import annotations

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.support import missing, wait_for


@dataclass(frozen=True)
class Machine:
    namespace: str
    name: str
    address: str

    def command(self, *arguments: object) -> list[str]:
        """The command that runs these arguments here, under this machine's host name."""
        named = ["unshare", "--uts", "sh", "-c", f'hostname {self.name} && exec "$@"', "sh"]
        return ["nsenter", f"--net=/run/netns/{self.namespace}", *named, *map(str, arguments)]


@contextmanager
def two_machines() -> Iterator[list[Machine]]:
    if os.getuid() != 0 or not shutil.which("ip"):
        missing("Network namespaces need root and iproute2.")
    tag = os.urandom(4).hex()
    machines = [Machine(f"tensortap-{tag}-{n}", f"node{n}", f"10.77.0.{n + 1}") for n in range(2)]
    with ExitStack() as stack:
        for machine in machines:
            _ip(f"netns add {machine.namespace}")
            stack.callback(_ip, f"netns delete {machine.namespace}")
        _ip(f"-n {machines[0].namespace} link add eth0 type veth peer name eth0 netns {machines[1].namespace}")
        for machine in machines:
            for setting in (f"address add {machine.address}/24 dev eth0", "link set eth0 up", "link set lo up"):
                _ip(f"-n {machine.namespace} {setting}")
        yield machines


def _ip(arguments: str) -> None:
    subprocess.run(["ip", *arguments.split()], check=True)


@contextmanager
def slurm(machines: list[Machine], folder: Path) -> Iterator[dict[str, str]]:
    """Slurm with these machines as its nodes, and no authentication. Gives the environment for its commands."""
    if not all(map(shutil.which, ("slurmctld", "slurmd", "srun"))):
        missing("Slurm is not installed. Debian has it as slurmctld, slurmd and slurm-client.")
    first = machines[0]
    nodes = [f"NodeName={one.name} NodeAddr={one.address} CPUs=1" for one in machines]
    settings = f"""
        ClusterName=test SlurmctldHost={first.name}({first.address}) SlurmUser=root
        AuthType=auth/none CredType=cred/none MpiDefault=none MailProg=/bin/true
        ProctrackType=proctrack/linuxproc TaskPlugin=task/none SlurmdParameters=config_overrides ReturnToService=2
        StateSaveLocation={folder} SlurmctldPidFile={folder}/controller.pid
        SlurmdSpoolDir={folder}/%n SlurmdPidFile={folder}/%n.pid
    """
    (folder / "slurm.conf").write_text(
        "\n".join([*settings.split(), *nodes, "PartitionName=all Nodes=ALL Default=YES"])
    )
    variables = {**os.environ, "SLURM_CONF": str(folder / "slurm.conf")}
    with ExitStack() as stack:
        log = stack.enter_context((folder / "log.txt").open("wb"))
        for command in (first.command("slurmctld", "-D"), *(one.command("slurmd", "-D") for one in machines)):
            daemon = stack.enter_context(subprocess.Popen(command, env=variables, stdout=log, stderr=log))
            stack.callback(daemon.kill)
        idle = first.command("sinfo", "--noheader", "--format=%t %D")
        wait_for(
            lambda: subprocess.run(idle, env=variables, capture_output=True).stdout == b"idle 2\n", "Slurm's nodes"
        )
        yield variables
