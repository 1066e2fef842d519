"""Runs a job's containers in the foreground, as the calling user, and always removes them."""

from __future__ import annotations

import os
import re
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import docker
from docker.errors import APIError
from docker.types import DeviceRequest, LogConfig, Mount
from docker.utils.socket import frames_iter

from tensortap.containers import relay
from tensortap.containers.engine import EngineError, connect, explanation
from tensortap.containers.network import is_loopback
from tensortap.containers.signals import GRACE_VARIABLE, STOPPING, TIMEOUT_VARIABLE, Signals, grace_seconds
from tensortap.core.config import RuleSpec
from tensortap.core.stores import is_s3
from tensortap.sdk import credentials
from tensortap.sdk.resources import parse_gpus, parse_shm_size

LABEL = "tensortap.job"
HOST = "algo-1"
#: After the script's grace, the supervisor inside has this long to finish its upload.
_UPLOAD_SECONDS = 600
_ENDPOINTS = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3")


@dataclass(frozen=True, kw_only=True)
class ContainerSpec:
    """Attributes:
    program: Replaces the image's entry point, unless it is None.
    mounts: The host's path for each path in the container.
    aws: Whether the container gets this user's AWS credentials, region and endpoint.
    loopback: The URLs on this machine's loopback that it must reach, besides that endpoint.
    """

    name: str
    image: str
    program: str | None
    arguments: list[str]
    mounts: Mapping[str, str]
    variables: Mapping[str, str] = field(default_factory=dict)
    folder: str | None = None
    aws: bool = False
    stdin: bool = False
    gpus: str | int | None = None
    shm_size: str | int | None = None
    loopback: tuple[str, ...] = ()
    host: str = HOST

    def reaching(self, rules: Sequence[RuleSpec]) -> ContainerSpec:
        """With what it takes to reach these rules' other trials and webhooks."""
        others = [path for rule in rules for path in rule.other_trials]
        timeout = {name: value for name, value in os.environ.items() if name == TIMEOUT_VARIABLE}
        return replace(
            self,
            mounts={**{path: path for path in others if not is_s3(path)}, **self.mounts},
            variables={**timeout, **self.variables},
            aws=self.aws or any(map(is_s3, others)),
            loopback=tuple(url for rule in rules for url in rule.webhooks if is_loopback(url)),
        )


def run_containers(specs: Sequence[ContainerSpec], signals: Signals) -> dict[str, int]:
    """Copies their output to ours and passes signals on. Returns each host's exit code, in the order of their ends.

    They differ only in their host and mounts. Several share a network, and when one fails the others are stopped.
    """
    with connect() as client, ExitStack() as stack:
        common, network = _surroundings(client, specs, stack)
        running = {}
        for spec in specs:
            mounts = [Mount(inside, outside, type="bind") for inside, outside in spec.mounts.items()]
            settings = {**common, "hostname": spec.host, "mounts": [*common["mounts"], *mounts]}
            container = client.containers.create(spec.image, spec.arguments, **settings)
            stack.callback(_remove, container, force=True, v=True)
            if network:
                network.disconnect(container)
                network.connect(container, aliases=[spec.host])
            running[spec.host] = container, _start(client, container, spec, f"[{spec.host}] " * (len(specs) > 1))
        return _attend(running, signals)


def calling_user(client: docker.DockerClient) -> dict[str, Any]:
    """A rootless engine already maps the container's root to the calling user."""
    if any("rootless" in option for option in client.info().get("SecurityOptions") or ()):
        return {"user": "0:0"}
    return {"user": f"{os.getuid()}:{os.getgid()}", "group_add": [str(group) for group in os.getgroups()]}


def _remove(thing: Any, **how: bool) -> None:
    with suppress(APIError):
        thing.remove(**how)


def _start(client: docker.DockerClient, container: Any, spec: ContainerSpec, prefix: str) -> threading.Thread:
    """Returns a thread that ends when the container does."""
    streams = {"stream": 1, "stdout": 1, "stderr": 1, "stdin": int(spec.stdin)}
    attached = client.api.attach_socket(str(container.id), streams)
    connection = getattr(attached, "_sock", attached)
    connection.settimeout(None)
    try:
        container.start()
    except APIError as error:
        if "gpu" not in explanation(error).lower():
            raise
        raise EngineError(
            f"Docker cannot give the container a GPU: {explanation(error)}. Install NVIDIA's driver and its "
            "Container Toolkit, or ask for no GPUs."
        ) from None
    copier = threading.Thread(target=_copy_output, args=(attached, prefix.encode()), daemon=True)
    copier.start()
    if spec.stdin:
        threading.Thread(target=_copy_input, args=(connection,), daemon=True).start()
    return copier


def _attend(running: dict[str, tuple[Any, threading.Thread]], signals: Signals) -> dict[str, int]:
    codes, kill_at = {}, float("inf")
    while running:
        if time.monotonic() > kill_at:
            signals.append(signal.SIGKILL)
        while signals:
            number = signals.popleft()
            if number in STOPPING - {signal.SIGINT}:
                kill_at = min(kill_at, time.monotonic() + grace_seconds() + _UPLOAD_SECONDS)
            for container, _ in running.values():
                with suppress(APIError):  # it has just ended
                    container.kill(signal.Signals(number).name)
        for host, (container, copier) in list(running.items()):
            copier.join(0.1 / len(running))
            if not copier.is_alive():
                del running[host]
                codes[host] = int(container.wait(timeout=60)["StatusCode"])
                if codes[host] and running:
                    signals.append(signal.SIGTERM)
    return codes


def _copy_output(attached: Any, prefix: bytes) -> None:
    """With a prefix, only whole lines are written, as other containers write too."""
    unended = {1: b"", 2: b""}
    for stream, data in frames_iter(attached, tty=False):  # type: ignore[no-untyped-call]
        if prefix:
            data = unended[stream] + data
            end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1 if len(data) < 1 << 20 else len(data)
            data, unended[stream] = b"".join(prefix + line for line in data[:end].splitlines(True)), data[end:]
        _write(stream, data)
    for stream, rest in unended.items():
        _write(stream, rest and prefix + rest + b"\n")


def _write(stream: int, data: bytes) -> None:
    target = (sys.stdout if stream == 1 else sys.stderr).buffer
    with suppress(OSError):  # go on draining, or the script would block
        target.write(data)
        target.flush()


def _copy_input(connection: socket.socket) -> None:
    with suppress(OSError):
        while data := os.read(0, 1 << 16):
            connection.sendall(data)
    with suppress(OSError):
        connection.shutdown(socket.SHUT_WR)


def _surroundings(
    client: docker.DockerClient, specs: Sequence[ContainerSpec], stack: ExitStack
) -> tuple[dict[str, Any], Any]:
    """The settings that the containers share, and their own network if they have one. `stack` ends what they need."""
    spec, mounts, network = specs[0], [], None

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
    on_desktop = bool(endpoints or spec.loopback) and "Docker Desktop" in client.info().get("OperatingSystem", "")
    if on_desktop:
        variables |= {name: _on_desktop(url) for name, url in endpoints.items()}
    loopback, joining = [*spec.loopback, *(() if on_desktop else endpoints.values())], {}
    if len(specs) > 1:
        name = re.sub(r"[^\w.-]", "-", f"tensortap-{spec.name}-{os.urandom(4).hex()}")
        network, joining = client.networks.create(name, labels={LABEL: spec.name}), {"network": name}
        stack.callback(_remove, network)
        if loopback and not on_desktop:
            stack.enter_context(relay.offering(loopback, mounted(str(relay.INSIDE))))
    shared = {"network_mode": "host", "extra_hosts": {HOST: "127.0.0.1"}} if loopback else {}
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
    return {**settings, **calling_user(client), **(joining or shared)}, network


def _on_desktop(url: str) -> str:
    parts = urlsplit(url)
    return parts._replace(netloc="host.docker.internal" + (f":{parts.port}" if parts.port else "")).geturl()
