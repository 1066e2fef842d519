"""One supervised process."""

from __future__ import annotations

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from tensortap.containers.supervisor.output import open_tees
from tensortap.core.errors import ConfigError

_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Command:
    """A command for the supervisor to run.

    Attributes:
        name: What messages call it. They never show the arguments, which may hold secrets.
        batch: True when no person is at the other end. The processes that it leaves behind are then ended, and
            it goes on if nobody reads its output.
        python: The interpreter that has the job's packages.
    """

    name: str
    arguments: tuple[str, ...]
    variables: Mapping[str, str]
    folder: str | None = None
    batch: bool = False
    python: str = sys.executable


class Child:
    """A running command. In the foreground of a terminal it stays in our process group, to read the keyboard.

    Elsewhere it leads its own, so that a signal sent to ours reaches it once: when we pass it on.
    """

    def __init__(self, command: Command) -> None:
        self.shares_terminal = not command.batch and _in_foreground()
        self._stdout, self._stderr = open_tees(is_lossy=command.batch)
        try:
            self._process = subprocess.Popen(
                command.arguments,
                env=command.variables,
                cwd=command.folder,
                stdout=self._stdout.entry if self._stdout else None,
                stderr=self._stderr.entry if self._stderr else None,
                close_fds=False,
                preexec_fn=_preparation(own_group=not self.shares_terminal),
            )
        except OSError as error:
            raise ConfigError(
                f"Cannot start {command.name}: {error.strerror}. Check that it is a program, and its arguments' size."
            ) from None
        finally:
            for tee in filter(None, {self._stdout, self._stderr}):
                tee.start()

    def wait(self, seconds: float) -> int | None:
        try:
            return self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None

    def send(self, number: int) -> None:
        """Signals the process alone: a script that saves a checkpoint on SIGTERM still needs its data loaders."""
        self._process.send_signal(number)

    def send_to_leftovers(self, number: int) -> bool:
        """Signals the rest of the process group, after the process has ended. Returns False if none is left."""
        if self.shares_terminal:
            return False
        with suppress(ChildProcessError):  # as a container's first process, we inherit orphans and must reap them
            while os.waitpid(-self._process.pid, os.WNOHANG)[0]:
                pass
        try:
            os.killpg(self._process.pid, number)
        except (ProcessLookupError, PermissionError):
            return False
        return True

    def tails(self, give_up: Callable[[], bool]) -> tuple[str, str]:
        """The ends of stdout and of stderr. Where they are one file, all is in the second."""
        stderr = self._stderr.finish(give_up) if self._stderr else ""
        return self._stdout.finish(give_up) if self._stdout and self._stdout is not self._stderr else "", stderr


def _in_foreground() -> bool:
    for descriptor in (0, 1, 2):
        with suppress(OSError):
            return os.tcgetpgrp(descriptor) == os.getpgrp()
    return False


def _preparation(own_group: bool) -> Callable[[], None]:
    prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None

    def prepare() -> None:
        if own_group:
            os.setpgid(0, 0)
        if prctl:  # SIGKILL cannot be passed on, so the kernel does it
            prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))

    return prepare
