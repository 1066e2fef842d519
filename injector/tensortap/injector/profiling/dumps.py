"""Has faulthandler write the stacks into the trial when Python cannot: while the GIL is held, and at a fatal signal.

faulthandler has one timer and one set of signal handlers for each process. The script gets either as soon as it asks.
"""

from __future__ import annotations

import faulthandler
import functools
import os
import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from tensortap.core import machine
from tensortap.injector.patches import patch

_FATAL = (signal.SIGSEGV, signal.SIGFPE, signal.SIGABRT, signal.SIGBUS, signal.SIGILL)
_enable = faulthandler.enable
_disable = faulthandler.disable
_is_enabled = faulthandler.is_enabled
_dump_later = faulthandler.dump_traceback_later
_cancel = faulthandler.cancel_dump_traceback_later


class StackDumps:
    """The file is empty unless the worker stands still or has died."""

    def __init__(self, undo: ExitStack) -> None:
        self._path = ""
        self._file: int | None = None
        self._has_signals = False
        self._has_timer = False
        self._script_has_timer = False
        self._lock = threading.RLock()
        for name in ("enable", "disable"):
            patch(undo, faulthandler, name, functools.partial(_after, self._leave_signals))
        patch(undo, faulthandler, "dump_traceback_later", functools.partial(_after, self._leave_timer))
        patch(undo, faulthandler, "is_enabled", lambda _: lambda: _is_enabled() and not self._has_signals)
        undo.callback(self.close)

    def open(self, path: str) -> None:
        """A folder that cannot be written is the writer's to report."""
        with self._lock, suppress(OSError):
            if self._file is not None:
                return
            os.makedirs(os.path.dirname(path), exist_ok=True)
            self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
            self._path = path
            if not _is_enabled() and not _are_fatal_signals_caught():
                _enable(self._file)
                self._has_signals = True

    def postpone(self, seconds: float) -> None:
        """Has the stacks dumped unless this is called again within that time."""
        with self._lock:
            if self._file is not None and not self._script_has_timer:
                _dump_later(seconds, file=self._file)
                self._has_timer = True

    def dump(self) -> None:
        with self._lock, suppress(OSError):
            if self._file is not None:
                os.ftruncate(self._file, 0)
                faulthandler.dump_traceback(self._file)

    def clear(self) -> None:
        with self._lock, suppress(OSError):
            if self._file is not None and os.fstat(self._file).st_size:
                os.ftruncate(self._file, 0)

    def close(self, remove: bool = True) -> None:
        with self._lock:
            self._stop_timer()
            self._leave_signals()
            if self._file is not None:
                os.close(self._file)
                self._file = None
                if remove:
                    with suppress(OSError):
                        os.unlink(self._path)

    def before_fork(self) -> None:
        """A child would wait at its exit for the timer's thread, which it does not have."""
        self._lock.acquire()
        self._stop_timer()

    def after_fork(self, in_child: bool) -> None:
        if in_child:
            self._lock = threading.RLock()
            self.close(remove=False)
        else:
            self._lock.release()

    @property
    def is_waiting(self) -> bool:
        """Whether the timer is to be set, as after a fork."""
        return self._file is not None and not (self._has_timer or self._script_has_timer)

    def _stop_timer(self) -> None:
        if self._has_timer:
            self._has_timer = False
            _cancel()

    def _leave_timer(self) -> None:
        with self._lock:
            self._stop_timer()
            self._script_has_timer = True

    def _leave_signals(self) -> None:
        if self._has_signals:
            self._has_signals = False
            _disable()


def _after(step_aside: Callable[[], None], original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        step_aside()
        return original(*args, **kwargs)

    return wrapper


def _are_fatal_signals_caught() -> bool:
    """A library that handles them itself, as a Java runtime does, must go on getting them first."""
    caught = machine.read("/proc/self/status").partition("SigCgt:")[2].split()[:1]
    return any(int(mask, 16) >> (number - 1) & 1 for mask in caught for number in _FATAL)
