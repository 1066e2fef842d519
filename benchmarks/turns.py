"""Times commands against each other on a noisy machine.

The commands run together but take turns, each paused with SIGSTOP while another runs. Drift in the machine's speed
hits them alike, and a background writer cannot hide its work in another's turn. A command prints "timing" when its
timed loop starts, and a line of JSON with `steps` and `weights` when it ends, as workloads.py does.
"""

from __future__ import annotations

import json
import os
import select
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

_TURN_SECONDS = 0.2
_PHASES = ("start", "loop", "tail")


@dataclass(frozen=True)
class Command:
    argv: Sequence[str]
    env: Mapping[str, str]


@dataclass(frozen=True)
class Timing:
    """`ratio` is the loop's time over the first command's, and `tail` the seconds from the loop's end to the exit."""

    ratio: float
    ms_per_step: float
    tail: float
    same_weights: bool


class _Process:
    def __init__(self, command: Command) -> None:
        self.seconds = dict.fromkeys(_PHASES, 0.0)
        self.phase, self.report, self._unread = "start", {}, b""
        env = {**os.environ, **command.env}
        self.child = subprocess.Popen(command.argv, env=env, stdout=subprocess.PIPE, start_new_session=True)
        self.signal(signal.SIGSTOP)

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.child.pid, number)

    def take_turn(self) -> None:
        phase, began = self.phase, time.perf_counter()
        self.signal(signal.SIGCONT)
        while self.phase == phase and (left := began + _TURN_SECONDS - time.perf_counter()) > 0:
            if select.select([self.child.stdout], [], [], left)[0]:
                self._read()
        self.signal(signal.SIGSTOP)
        self.seconds[phase] += time.perf_counter() - began

    def _read(self) -> None:
        data = os.read(self.child.stdout.fileno(), 1 << 16)
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in lines:
            if line.strip() == b"timing":
                self.phase = "loop"
            elif line.startswith(b'{"steps"'):
                self.phase, self.report = "tail", json.loads(line)
        if not data:
            self.phase = "ended"


def compare(commands: Sequence[Command]) -> list[Timing]:
    """The first command is the baseline."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # or paused commands would be left behind
    processes = [_Process(command) for command in commands]
    try:
        for phase in _PHASES:
            while waiting := [process for process in processes if process.phase == phase]:
                for process in waiting:
                    process.take_turn()
    finally:
        for process in processes:
            process.signal(signal.SIGCONT if process.phase == "ended" else signal.SIGKILL)
    for process, command in zip(processes, commands, strict=True):
        process.child.stdout.close()
        if process.child.wait() or not process.report:
            raise SystemExit(f"This failed: {' '.join(command.argv)}")
    base = processes[0]
    return [
        Timing(
            process.seconds["loop"] / base.seconds["loop"],
            1000 * process.seconds["loop"] / process.report["steps"],
            process.seconds["tail"],
            process.report["weights"] == base.report["weights"],
        )
        for process in processes
    ]
