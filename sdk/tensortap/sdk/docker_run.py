"""Runs one container in the foreground, as the calling user, and always removes it."""

from __future__ import annotations

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import urlsplit

import docker
from docker.errors import APIError
from docker.types import DeviceRequest, LogConfig, Mount
from docker.utils.socket import frames_iter

from tensortap.containers.engine import EngineError, connect
from tensortap.containers.network import is_loopback
from tensortap.containers.signals import GRACE_VARIABLE, STOPPING, TIMEOUT_VARIABLE, Signals, grace_seconds
from tensortap.core.config import RuleSpec
from tensortap.core.stores import is_s3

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
    loopback: Whether it must reach a server on this machine's loopback.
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
    gpus: bool = False
    loopback: bool = False

    def reaching(self, rules: Sequence[RuleSpec]) -> ContainerSpec:
        """With what it takes to reach these rules' other trials and webhooks."""
        others = [path for rule in rules for path in rule.other_trials]
        timeout = {name: value for name, value in os.environ.items() if name == TIMEOUT_VARIABLE}
        return replace(
            self,
            mounts={**{path: path for path in others if not is_s3(path)}, **self.mounts},
            variables={**timeout, **self.variables},
            aws=self.aws or any(map(is_s3, others)),
            loopback=any(is_loopback(url) for rule in rules for url in rule.webhooks),
        )


def run_container(spec: ContainerSpec, signals: Signals) -> int:
    """Copies its output to ours and passes signals on. Returns its exit code."""
    with connect() as client:
        container = client.containers.create(spec.image, spec.arguments, **_settings(client, spec))
        try:
            streams = {"stream": 1, "stdout": 1, "stderr": 1, "stdin": int(spec.stdin)}
            attached = client.api.attach_socket(str(container.id), streams)
            connection = getattr(attached, "_sock", attached)
            connection.settimeout(None)
            container.start()
            copier = threading.Thread(target=_copy_output, args=(attached,), daemon=True)
            copier.start()
            if spec.stdin:
                threading.Thread(target=_copy_input, args=(connection,), daemon=True).start()
            _attend(container, copier, signals)
            code = int(container.wait(timeout=60)["StatusCode"])
            if code == 127 and f"exec {spec.program} failed".encode() in container.logs(tail=1):
                raise EngineError(
                    f"The image {spec.image} has no `{spec.program}` command. Install tensortap in it, or make one "
                    f"from it with `tensortap build FRAMEWORK --base {spec.image}`."
                )
            return code
        finally:
            with suppress(APIError):
                container.remove(force=True, v=True)


def _attend(container: Any, copier: threading.Thread, signals: Signals) -> None:
    kill_at = float("inf")
    while copier.is_alive():
        if time.monotonic() > kill_at:
            signals.append(signal.SIGKILL)
        while signals:
            number = signals.popleft()
            if number in STOPPING - {signal.SIGINT}:
                kill_at = min(kill_at, time.monotonic() + grace_seconds() + _UPLOAD_SECONDS)
            with suppress(APIError):  # it has just ended
                container.kill(signal.Signals(number).name)
        copier.join(0.1)


def _copy_output(attached: Any) -> None:
    for stream, data in frames_iter(attached, tty=False):  # type: ignore[no-untyped-call]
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


def _settings(client: docker.DockerClient, spec: ContainerSpec) -> dict[str, Any]:
    engine = client.info()
    # The user has no entry in the image's /etc/passwd, and libraries ask for a name and a home.
    variables = {"USER": "tensortap", "HOME": "/tmp", GRACE_VARIABLE: f"{grace_seconds():f}"}
    variables |= {**(_aws_variables() if spec.aws else {}), **spec.variables}
    shared = {"network_mode": "host", "extra_hosts": {HOST: "127.0.0.1"}}
    network: dict[str, Any] = shared if spec.loopback else {}
    for name in (name for name in _ENDPOINTS if is_loopback(variables.get(name, ""))):
        if "Docker Desktop" in engine.get("OperatingSystem", ""):
            url = urlsplit(variables[name])
            variables[name] = url._replace(
                netloc="host.docker.internal" + (f":{url.port}" if url.port else "")
            ).geturl()
        else:
            network = shared
    # A rootless engine already maps the container's root to the calling user.
    rootless = any("rootless" in option for option in engine.get("SecurityOptions") or ())
    return {
        "entrypoint": [spec.program] if spec.program else None,
        "environment": variables,
        "mounts": [Mount(inside, outside, type="bind") for inside, outside in spec.mounts.items()],
        "working_dir": spec.folder,
        "user": "0:0" if rootless else f"{os.getuid()}:{os.getgid()}",
        "group_add": [] if rootless else [str(group) for group in os.getgroups()],
        "hostname": HOST,
        "labels": {LABEL: spec.name},
        "stdin_open": spec.stdin,
        "init": True,
        # The output is streamed to us, so the engine's copy need only hold the last lines.
        "log_config": LogConfig(type="json-file", config={"max-size": "1m"}),
        "shm_size": "8g",  # a limit, not a reservation; Docker's 64 MB is too little for data loaders
        "device_requests": [DeviceRequest(count=-1, capabilities=[["gpu"]])] if spec.gpus else None,
        **network,
    }


def _aws_variables() -> dict[str, str]:
    """Resolved here, as the container has neither this user's profiles nor their single sign-on."""
    import boto3

    session = boto3.session.Session()
    variables = {name: os.environ.get(name) for name in ("AWS_ENDPOINT_URL", "AWS_EC2_METADATA_DISABLED")}
    endpoint = session.client("s3").meta.endpoint_url
    variables["AWS_ENDPOINT_URL_S3"] = None if ".amazonaws.com" in endpoint else endpoint
    variables["AWS_DEFAULT_REGION"] = session.region_name
    if credentials := session.get_credentials():
        frozen = credentials.get_frozen_credentials()
        variables["AWS_ACCESS_KEY_ID"], variables["AWS_SECRET_ACCESS_KEY"] = frozen.access_key, frozen.secret_key
        variables["AWS_SESSION_TOKEN"] = frozen.token
    return {name: value for name, value in variables.items() if value}
