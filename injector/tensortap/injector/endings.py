"""Notices how the process ends, so that the trial is flushed and says so."""

from __future__ import annotations

import functools
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from tensortap.injector import exit_status
from tensortap.injector.patches import patch
from tensortap.injector.sigterm import Sigterm

Ending = tuple[str, str]


class Endings:
    """Watches the ways in which the process can end.

    `close(status, reason)` is called on the ways out that skip `atexit`; `ending()` serves the others.
    """

    def __init__(self, close: Callable[[str, str], None]) -> None:
        self._close = close
        self._sigterm = Sigterm(lambda: close(*self.ending()))
        self._undo = ExitStack()

    def watch(self) -> None:
        if not exit_status.is_watching():
            exit_status.watch()
            self._undo.callback(exit_status.stop)
        patch(self._undo, os, "_exit", self._closing_first)
        self._sigterm.watch(self._undo)

    def forget(self) -> None:
        """Undoes the patches. A forked child must die of SIGTERM as it would without us."""
        self._undo.close()

    def ending(self) -> Ending:
        error = getattr(sys, "last_value", None)
        if isinstance(error, KeyboardInterrupt):
            return "stopped", "The script was interrupted with Ctrl-C."
        if error is not None and not hasattr(sys, "ps1") and not self._sigterm.has_arrived:
            return ending_by(error)
        return self._by_code(exit_status.code)

    def _by_code(self, code: object) -> Ending:
        return ("stopped", "The script was stopped with SIGTERM.") if self._sigterm.has_arrived else _by_code(code)

    def _closing_first(self, exit_now: Callable[[int], Any]) -> Callable[[int], Any]:
        @functools.wraps(exit_now)
        def _exit(status: int) -> Any:
            try:
                self._close(*self._by_code(status))
            finally:
                exit_now(status)

        return _exit


def ending_by(error: BaseException) -> Ending:
    """How a script ends that lets this exception out."""
    if isinstance(error, SystemExit):
        return _by_code(error.code)
    return "failed", "".join(traceback.format_exception_only(error)).strip()


def _by_code(code: object) -> Ending:
    if code is None or (isinstance(code, int) and code == 0):
        return "completed", ""
    return "failed", f"The script exited with {code!r}."
