"""Runs a job's containers in the foreground, as the calling user, and always removes them."""

from __future__ import annotations

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

import docker
from docker.errors import APIError
from docker.types import Mount
from docker.utils.socket import frames_iter

from tensortap.containers.images.engine import EngineError, connect, explanation
from tensortap.containers.supervisor.signals import STOPPING, Signals, grace_seconds
from tensortap.sdk.backends.docker.spec import ContainerSpec, remove, shared_settings

#: After the script's grace, the supervisor inside has this long to finish its upload.
_UPLOAD_SECONDS = 600


def run_containers(specs: Sequence[ContainerSpec], signals: Signals) -> dict[str, int]:
    """Copies their output to ours and passes signals on. Returns each host's exit code, in the order of their ends.

    They differ only in their host and mounts. Several share a network, and when one fails the others are stopped.
    """
    with connect() as client, ExitStack() as stack:
        common, network = shared_settings(client, specs, stack)
        running = {}
        for spec in specs:
            mounts = [
                Mount(inside, outside, type="bind", read_only=inside in spec.read_only)
                for inside, outside in spec.mounts.items()
            ]
            settings = {**common, "hostname": spec.host, "mounts": [*common["mounts"], *mounts]}
            container = client.containers.create(spec.image, spec.arguments, **settings)
            stack.callback(remove, container, force=True, v=True)
            if network:
                network.disconnect(container)
                network.connect(container, aliases=[spec.host])
            running[spec.host] = container, _start(client, container, spec, f"[{spec.host}] " * (len(specs) > 1))
        return _poll(running, signals)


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


def _poll(running: dict[str, tuple[Any, threading.Thread]], signals: Signals) -> dict[str, int]:
    codes = {}
    kill_at = float("inf")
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
    """Copies a container's output. With a prefix, only whole lines are written, as other containers write too."""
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
