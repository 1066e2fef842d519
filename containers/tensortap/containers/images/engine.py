"""The connection to a Docker engine."""

from __future__ import annotations

import os
import socket
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager

import docker
from docker.errors import APIError, DockerException, ImageNotFound

from tensortap.containers.messages import say
from tensortap.core.errors import StoreError, TensortapError

_REQUEST_SECONDS = 120


class EngineError(TensortapError):
    """There is no Docker engine, or it refuses."""


@contextmanager
def connect() -> Iterator[docker.DockerClient]:
    """The engine that the `docker` command would use. Its failures inside the block become `EngineError`."""
    try:
        client = _client()
    except (DockerException, OSError) as error:
        raise EngineError(
            f"No Docker engine answers ({error}). Start Docker or set DOCKER_HOST. To run without Docker, use "
            'instance_type="process", or `tensortap run` without --image.'
        ) from None
    try:
        with closing(client):
            yield client
    except StoreError:
        raise
    except (DockerException, OSError) as error:
        raise EngineError(f"Docker failed: {explanation(error)}") from error


def _client() -> docker.DockerClient:
    context = None if os.environ.get("DOCKER_HOST") else _context()
    if context and context.Name != "default":
        _check_socket(context.Host or "")
        return docker.DockerClient(context.Host, timeout=_REQUEST_SECONDS, tls=context.TLSConfig or False)
    _check_socket(os.environ.get("DOCKER_HOST") or "unix:///var/run/docker.sock")
    return docker.from_env(timeout=_REQUEST_SECONDS)


def _context() -> docker.Context | None:
    if not (name := os.environ.get("DOCKER_CONTEXT")):
        return docker.ContextAPI.get_current_context()
    if context := docker.ContextAPI.get_context(name):
        return context
    raise EngineError(f"DOCKER_CONTEXT is {name!r}, but there is no such context. See `docker context ls`.")


def _check_socket(host: str) -> None:
    """Tries a local socket first. If it refuses, the docker package hides the cause and leaks its own socket."""
    if host.startswith("unix://") and sys.platform != "win32":
        path = "/" + host.removeprefix("unix://").lstrip("/")
        with socket.socket(socket.AF_UNIX) as probe:
            probe.settimeout(_REQUEST_SECONDS)
            try:
                probe.connect(path)
            except OSError as error:
                raise OSError(f"{path}: {error.strerror or error}") from None


def explanation(error: Exception) -> str:
    return str(error.explanation if isinstance(error, APIError) and error.explanation else error)


def has_image(client: docker.DockerClient, image: str) -> bool:
    try:
        client.images.get(image)
    except ImageNotFound:
        return False
    return True


def pull_if_missing(client: docker.DockerClient, image: str) -> None:
    if has_image(client, image):
        return
    say(f"Pulling {image}")
    try:
        client.images.pull(image)
    except APIError as error:
        raise EngineError(
            f"The image {image} is not on this machine and cannot be pulled: {explanation(error)}. "
            "Check its name, or make one with `tensortap build`."
        ) from None
