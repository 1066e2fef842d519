"""Samples the stacks of a data loader's processes, which send them to the process that trains.

They go as datagrams to a socket that has no file, so nothing waits and nothing is left behind. Only Linux has those.
"""

from __future__ import annotations

import _thread
import json
import math
import os
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from tensortap.core import machine
from tensortap.core.stacks import Frame, Summary
from tensortap.injector.profiling.gil import Pacer
from tensortap.injector.profiling.sampler import Sampler, leave_signals_to_others, pause

_SEND_SECONDS = 0.2
#: Reading it walks the process's page tables.
_MEMORY_SECONDS = 2.0
_FORGOTTEN_AFTER = 5.0
_LARGEST_DATAGRAM = 1 << 16


def _address(token: str, pid: int) -> str:
    return f"\0tensortap-{token}-{pid}"


def report_to(token: str, parent: int, while_in: str) -> None:
    """Call it on the main thread of a loader's process. Stacks count while a function named `while_in` runs."""
    if sys.platform == "linux":
        _thread.start_new_thread(_report, (_address(token, parent), _thread.get_ident(), while_in))


def _report(address: str, thread: int, while_in: str) -> None:
    leave_signals_to_others()
    sampler = Sampler()
    pacer = Pacer(time.sleep)
    began = before = sent = time.monotonic()
    measured = -math.inf
    memory = math.nan
    samples: dict[Summary, float] = {}
    with suppress(Exception), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
        channel.setblocking(False)
        for count in range(sys.maxsize):
            pacer.wait(2 * pause(before - began, count), count)
            now = time.monotonic()
            if (summary := sampler.sample_inside(thread, while_in)) is not None:
                samples[summary] = samples.pop(summary, 0) + now - before  # the latest goes last
            before = now
            if now - measured >= _MEMORY_SECONDS:
                measured = now
                memory = machine.private_bytes()
            if now - sent >= (_SEND_SECONDS if samples else _MEMORY_SECONDS) or not count:
                stacks = [[one.frames, one.inside, sorted(one.activities), seconds] for one, seconds in samples.items()]
                with suppress(OSError):  # nobody listens, or the queue is full
                    channel.sendto(json.dumps([os.getpid(), memory, stacks]).encode(), address)
                sent = now
                samples = {}


class Loader(NamedTuple):
    """The latest news of one process. `stack` is None while it has nothing to do."""

    heard: float
    memory: float
    stack: Summary | None


class Loaders:
    """The training process's end."""

    def __init__(self) -> None:
        self.by_pid: dict[int, Loader] = {}
        #: The most processes that a loader of the script's had.
        self.count = 0
        self._channel: socket.socket | None = None

    def listen(self, token: str, count: int) -> None:
        self.count = max(count, self.count)
        if self._channel is None and sys.platform == "linux":
            self._channel = channel = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
            channel.setblocking(False)
            with suppress(OSError):
                channel.bind(_address(token, os.getpid()))

    def close(self) -> None:
        if self._channel is not None:
            self._channel.close()
        self._channel = None
        self.by_pid = {}

    def memory(self) -> float:
        return sum(loader.memory for loader in list(self.by_pid.values())) if self.by_pid else math.nan

    def receive(self) -> Iterator[tuple[Summary, float]]:
        """The stacks that have arrived, each with its seconds."""
        now = time.monotonic()
        with suppress(OSError, ValueError, TypeError):
            while self._channel is not None:
                pid, memory, stacks = json.loads(self._channel.recv(_LARGEST_DATAGRAM))
                summary = None
                for frames, inside, activities, seconds in stacks:
                    own = tuple(Frame(*frame) for frame in frames)
                    summary = Summary(own, inside and Frame(*inside), frozenset(activities), "")
                    yield summary, float(seconds)
                self.by_pid[int(pid)] = Loader(now, float(memory), summary)
        if self.by_pid:
            self.by_pid = {pid: one for pid, one in self.by_pid.items() if now - one.heard < _FORGOTTEN_AFTER}
