"""Notices how the process ends, so that the trial is flushed and says so."""

from __future__ import annotations

import functools
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

from tensortap.injector.patches import patch

Ending = tuple[str, str]


class Endings:
    """`close(status, reason)` is called on the ways out that skip `atexit`; `ending()` serves the others."""

    def __init__(self, close: Callable[[str, str], None]) -> None:
        self._close = close
        self._exit_code: object = None
        self._stopped = False
        self._undo = ExitStack()

    def watch(self) -> None:
        patch(self._undo, os, "_exit", self._closing_first)
        patch(self._undo, sys, "exit", self._noting_code)
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._terminated)

    def forget(self) -> None:
        """For a forked child, which must die of SIGTERM as it would have without us."""
        self._undo.close()
        if signal.getsignal(signal.SIGTERM) == self._terminated:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def ending(self) -> Ending:
        error = getattr(sys, "last_value", None)
        if isinstance(error, KeyboardInterrupt):
            return "stopped", "The script was interrupted with Ctrl-C."
        if self._stopped:
            return "stopped", "The script was stopped with SIGTERM."
        if error is not None and not hasattr(sys, "ps1"):
            return "failed", "".join(traceback.format_exception_only(error)).strip()
        return _by_code(self._exit_code)

    def _terminated(self, number: int, frame: FrameType | None) -> None:
        self._stopped = True
        # A handler of the script's own may call the one that it replaced. Then the script decides when to exit.
        if signal.getsignal(number) == self._terminated:
            signal.signal(number, signal.SIG_DFL)
            try:
                self._close(*self.ending())
            finally:
                os.kill(os.getpid(), number)

    def _closing_first(self, exit_now: Callable[[int], Any]) -> Callable[[int], Any]:
        @functools.wraps(exit_now)
        def _exit(status: int) -> Any:
            try:
                self._close(*_by_code(status))
            finally:
                exit_now(status)

        return _exit

    def _noting_code(self, leave: Callable[[object], Any]) -> Callable[[object], Any]:
        @functools.wraps(leave)
        def exit(status: object = None) -> Any:
            if threading.current_thread() is threading.main_thread():
                self._exit_code = status
            return leave(status)

        return exit


def _by_code(code: object) -> Ending:
    return ("completed", "") if code in (None, 0) else ("failed", f"The script exited with {code!r}.")
