"""Has faulthandler write the stacks into the trial when Python cannot: while the GIL is held, and at a fatal signal.

faulthandler has one set of handlers of fatal signals for each process. The script gets them as soon as it asks.
"""

from __future__ import annotations

import faulthandler
import functools
import os
import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from tensortap.core import machine, pulse
from tensortap.core.stacks import Dump, parse_dump
from tensortap.injector.patches import patch

_FATAL = (signal.SIGSEGV, signal.SIGFPE, signal.SIGABRT, signal.SIGBUS, signal.SIGILL)
_enable = faulthandler.enable
_disable = faulthandler.disable
_is_enabled = faulthandler.is_enabled


class StackDumps:
    """The file is empty unless the worker stands still or has died."""

    def __init__(self, undo: ExitStack) -> None:
        self._path = ""
        self._file: int | None = None
        self._has_signals = False
        self._answers_supervisor = False
        self._lock = threading.RLock()
        for name in ("enable", "disable"):
            patch(undo, faulthandler, name, functools.partial(_after, self._leave_signals))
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
            if not _is_enabled() and not _is_any_caught(*_FATAL):
                _enable(self._file)
                self._has_signals = True
            if not _is_any_caught(pulse.SIGNAL):
                faulthandler.register(pulse.SIGNAL, self._file)
                self._answers_supervisor = True

    def dump(self) -> None:
        with self._lock, suppress(OSError):
            if self._file is not None:
                os.ftruncate(self._file, 0)
                faulthandler.dump_traceback(self._file)

    def take(self) -> Dump | None:
        """The dump that the supervisor has asked for, if any. The file is then emptied."""
        with self._lock, suppress(OSError):
            if self._file is not None and (dump := parse_dump(Path(self._path).read_text(errors="replace"))):
                self.clear()
                return dump
        return None

    def clear(self) -> None:
        with self._lock, suppress(OSError):
            if self._file is not None and os.fstat(self._file).st_size:
                os.ftruncate(self._file, 0)

    def close(self, remove: bool = True) -> None:
        with self._lock:
            if self._answers_supervisor:
                self._answers_supervisor = False
                faulthandler.unregister(pulse.SIGNAL)
            self._leave_signals()
            if self._file is not None:
                os.close(self._file)
                self._file = None
                if remove:
                    with suppress(OSError):
                        os.unlink(self._path)

    def forget(self) -> None:
        """In a forked child: the file is the parent's."""
        self._lock = threading.RLock()
        self.close(remove=False)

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


def _is_any_caught(*signals: int) -> bool:
    """A library that handles a signal itself, as the Java and Go runtimes do, must go on getting it."""
    caught = machine.read("/proc/self/status").partition("SigCgt:")[2].split()[:1]
    return any(int(mask, 16) >> (number - 1) & 1 for mask in caught for number in signals)
