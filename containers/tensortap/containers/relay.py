"""Lets a container on a network of its own reach servers on this machine's loopback, at their usual URLs.

Outside, each port has a Unix socket in a folder that the container mounts. Inside, `train` listens on the same port of
its own loopback. So no port is opened to any network, and neither a firewall nor a rootless engine is in the way.
An engine in a virtual machine cannot mount a socket. There the folder has plain files, and the machine has a name.
"""

from __future__ import annotations

import ipaddress
import os
import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

#: Where the folder of sockets is in a container.
INSIDE = Path("/run/tensortap/loopback")
#: This machine, as seen from a container in a virtual machine, such as Docker Desktop's.
MACHINE = "host.docker.internal"


@contextmanager
def serve_loopback(urls: Iterable[str], folder: Path) -> Iterator[None]:
    """Relays to these URLs from sockets in `folder`. This runs outside the container."""
    with ExitStack() as stack:
        for host, port in _addresses(urls):
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            with _short_path(folder) as short:
                listener.bind(f"{short}/{port}@{host}")
            stack.enter_context(relaying(listener, partial(socket.create_connection, (host, port))))
        yield


def point_to_machine(urls: Iterable[str], folder: Path) -> None:
    """Has the container relay these URLs to `MACHINE`. This runs outside the container."""
    for host, port in _addresses(urls):
        (folder / f"{port}@{host}").touch()


def _addresses(urls: Iterable[str]) -> set[tuple[str | None, int]]:
    return {(parts.hostname, parts.port or socket.getservbyname(parts.scheme)) for parts in map(urlsplit, urls)}


@contextmanager
def connect_loopback() -> Iterator[None]:
    """Relays from the container's loopback to the mounted sockets, if there are any."""
    with ExitStack() as stack:
        for path in INSIDE.glob("*@*"):
            port, _, host = path.name.partition("@")
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            with suppress(OSError):  # two names of one address
                address = "127.0.0.1" if host.endswith("localhost") else host
                listener = stack.enter_context(socket.create_server((address, int(port)), family=family))
                stack.enter_context(relaying(listener, partial(_connect, path, int(port))))
        yield


@contextmanager
def relaying(listener: socket.socket, connect: Callable[[], socket.socket]) -> Iterator[None]:
    """Joins each connection that arrives to a new one from `connect`."""

    def accept() -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=_join, args=(listener.accept()[0], connect), daemon=True).start()

    listener.listen()
    threading.Thread(target=accept, name="tensortap-relay", daemon=True).start()
    try:
        yield
    finally:
        with suppress(OSError):
            listener.shutdown(socket.SHUT_RDWR)


@contextmanager
def _short_path(folder: Path) -> Iterator[str]:
    """A socket's path may have only 107 bytes."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{descriptor}"
    finally:
        os.close(descriptor)


def _connect(path: Path, port: int) -> socket.socket:
    if not path.is_socket():
        return socket.create_connection((MACHINE, port))
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(str(path))
    return connection


def _join(near: socket.socket, connect: Callable[[], socket.socket]) -> None:
    with suppress(OSError), near, connect() as far:
        for end in (near, far):
            if end.family != socket.AF_UNIX:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        back = threading.Thread(target=_copy, args=(far, near), daemon=True)
        back.start()
        _copy(near, far)
        back.join()


def _copy(source: socket.socket, target: socket.socket) -> None:
    with suppress(OSError):
        while data := source.recv(1 << 18):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_WR)


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return address.is_loopback or address.is_unspecified
