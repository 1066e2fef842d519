"""The hosts of a job, and which of them this is."""

from __future__ import annotations

import hashlib
import socket
from dataclasses import dataclass
from functools import cached_property

from tensortap.containers.contract.layout import RESOURCES, Layout
from tensortap.core.errors import ConfigError
from tensortap.core.format import keys

#: Where the workers of several hosts meet, on the first one. SageMaker's own PyTorch images use the same.
MASTER_PORT = 7777


def host_names(count: int) -> list[str]:
    """The host names that SageMaker uses."""
    return [f"algo-{number}" for number in range(1, count + 1)]


@dataclass(frozen=True)
class Hosts:
    """The hosts of a job. With `is_open_ended`, there may be more than `names` lists."""

    names: tuple[str, ...] = ("localhost",)
    current: str = "localhost"
    interface: str = "eth0"
    is_open_ended: bool = False

    @classmethod
    def of(cls, layout: Layout) -> Hosts:
        resources = layout.read_config(RESOURCES) or {}
        names = tuple(resources.get("hosts") or cls.names)
        current = resources.get("current_host", names[0])
        if current not in names:
            raise ConfigError(f"{layout.config / RESOURCES}: current_host is {current!r}, which is not among hosts.")
        return cls(names, current, resources.get("network_interface_name", cls.interface))

    @property
    def rank(self) -> int:
        return self.names.index(self.current)

    @property
    def several(self) -> bool:
        return len(self.names) > 1

    @cached_property
    def master_port(self) -> int:
        """A job on a loopback may share it with other jobs, so it takes a free port."""
        if self.several or self.interface != "lo":
            return MASTER_PORT
        with socket.create_server(("127.0.0.1", 0)) as listener:
            return int(listener.getsockname()[1])

    def new_stream(self, job_name: str) -> keys.Stream:
        """This host's stream. Several hosts derive their token from the job's name, so they form one trial."""
        token = hashlib.sha256(job_name.encode()).hexdigest()[:8] if self.several else keys.new_token()
        return keys.Stream.new(token, "host", self.rank, 0 if self.is_open_ended else len(self.names))


ONE_HOST = Hosts()
