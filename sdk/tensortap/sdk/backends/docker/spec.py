"""The description of a container, and the Docker settings for it."""

from __future__ import annotations

import os
import re
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import docker
from docker.errors import APIError
from docker.types import DeviceRequest, LogConfig, Mount

from tensortap.containers import relay
from tensortap.containers.relay import is_loopback
from tensortap.containers.supervisor.signals import GRACE_VARIABLE, TIMEOUT_VARIABLE, grace_seconds
from tensortap.core.config import RuleSpec
from tensortap.core.stores import is_s3
from tensortap.sdk.backends.docker import credentials
from tensortap.sdk.backends.docker.resources import parse_gpus, parse_shm_size

LABEL = "tensortap.job"
HOST = "algo-1"
_ENDPOINTS = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3")


@dataclass(frozen=True, kw_only=True)
class ContainerSpec:
    """A container to start.

    Attributes:
        program: Replaces the image's entry point, unless it is None.
        mounts: The host's path for each path in the container.
        read_only: The paths in the container, among `mounts`, that it cannot write to.
        aws: Whether the container gets this user's AWS credentials, region and endpoint.
        loopback: The URLs on this machine's loopback that it must reach, besides that endpoint.
    """

    name: str
    image: str
    program: str | None
    arguments: list[str]
    mounts: Mapping[str, str]
    variables: Mapping[str, str] = field(default_factory=dict)
    read_only: frozenset[str] = frozenset()
    folder: str | None = None
    aws: bool = False
    stdin: bool = False
    gpus: str | int | None = None
    shm_size: str | int | None = None
    loopback: tuple[str, ...] = ()
    host: str = HOST

    def with_rule_access(self, rules: Sequence[RuleSpec]) -> ContainerSpec:
        """A copy that can reach these rules' other trials and webhooks."""
        others = [path for rule in rules for path in rule.other_trials]
        timeout = {name: value for name, value in os.environ.items() if name == TIMEOUT_VARIABLE}
        return replace(
            self,
            mounts={**{path: path for path in others if not is_s3(path)}, **self.mounts},
            variables={**timeout, **self.variables},
            aws=self.aws or any(map(is_s3, others)),
            loopback=tuple(url for rule in rules for url in rule.webhooks if is_loopback(url)),
        )


def is_rootless(client: docker.DockerClient) -> bool:
    return any("rootless" in option for option in client.info().get("SecurityOptions") or ())


def is_in_virtual_machine(client: docker.DockerClient) -> bool:
    return sys.platform != "linux" or "Docker Desktop" in client.info().get("OperatingSystem", "")


def calling_user(client: docker.DockerClient) -> dict[str, Any]:
    """A rootless engine already maps the container's root to the calling user."""
    if is_rootless(client):
        return {"user": "0:0"}
    return {"user": f"{os.getuid()}:{os.getgid()}", "group_add": [str(group) for group in os.getgroups()]}


def remove(thing: Any, **how: bool) -> None:
    """A container or a network, which may be gone already."""
    with suppress(APIError):
        thing.remove(**how)


def shared_settings(
    client: docker.DockerClient, specs: Sequence[ContainerSpec], stack: ExitStack
) -> tuple[dict[str, Any], Any]:
    """The settings that the containers share, and their own network if they have one. `stack` ends what they need."""
    spec = specs[0]
    mounts = []
    network = None

    def mounted(inside: str) -> Path:
        folder = os.path.realpath(stack.enter_context(tempfile.TemporaryDirectory(prefix="tensortap-")))
        mounts.append(Mount(inside, folder, type="bind"))
        return Path(folder)

    # The user has no entry in the image's /etc/passwd, and libraries ask for a name and a home.
    variables = {"USER": "tensortap", "HOME": "/tmp", GRACE_VARIABLE: f"{grace_seconds():f}"}
    if spec.aws:
        variables |= stack.enter_context(credentials.aws_variables(mounted(credentials.INSIDE)))
    variables |= spec.variables
    endpoints = {name: variables[name] for name in _ENDPOINTS if is_loopback(variables.get(name, ""))}
    loopback = [*spec.loopback, *endpoints.values()]
    joining: dict[str, Any] = {}
    if loopback and is_in_virtual_machine(client):
        relay.point_to_machine(loopback, mounted(str(relay.INSIDE)))
        if spec.program is None:  # the image's own entry point may not start the relay
            variables |= {name: _on_machine(url) for name, url in endpoints.items()}
    elif loopback and (len(specs) > 1 or is_rootless(client)):  # a rootless engine's "host" network is not ours
        stack.enter_context(relay.serve_loopback(loopback, mounted(str(relay.INSIDE))))
    elif loopback:
        joining = {"network_mode": "host", "extra_hosts": {HOST: "127.0.0.1"}}
    if len(specs) > 1:
        name = re.sub(r"[^\w.-]", "-", f"tensortap-{spec.name}-{os.urandom(4).hex()}")
        network = client.networks.create(name, labels={LABEL: spec.name})
        joining = {"network": name}
        stack.callback(remove, network)
    gpus = parse_gpus(spec.gpus)
    which: dict[str, Any] = {"device_ids": gpus} if isinstance(gpus, list) else {"count": gpus}
    settings = {
        "entrypoint": [spec.program] if spec.program else None,
        "environment": variables,
        "mounts": mounts,
        "working_dir": spec.folder,
        "labels": {LABEL: spec.name},
        "stdin_open": spec.stdin,
        "init": True,
        # The output is streamed to us, so the engine's copy need only hold the last lines.
        "log_config": LogConfig(type="json-file", config={"max-size": "1m"}),
        "shm_size": parse_shm_size(spec.shm_size),
        "device_requests": [DeviceRequest(capabilities=[["gpu"]], **which)] if gpus else None,
    }
    return {**settings, **calling_user(client), **joining}, network


def _on_machine(url: str) -> str:
    parts = urlsplit(url)
    return parts._replace(netloc=relay.MACHINE + (f":{parts.port}" if parts.port else "")).geturl()
