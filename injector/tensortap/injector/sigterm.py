"""Hears of SIGTERM, while the script sees and sets its handler as it would without us.

Scripts and libraries install a handler only if there is none, or call the one that they replaced. So ours stands in
front of theirs, and `signal.getsignal` and `signal.signal` speak only of theirs.
"""

from __future__ import annotations

import ctypes
import functools
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

from tensortap.injector.patches import patch

#: `signal` calls this module's functions by name, so a patch here also reaches `from signal import getsignal`.
_signal: Any = sys.modules["_signal"]
_get_handler = _signal.getsignal
_set_handler = _signal.signal
_SIGTERM = int(signal.SIGTERM)
_postponing: list[ExitStack] = []


class Sigterm:
    """Our handler of SIGTERM. It calls `before_death` when the signal is about to end the process."""

    def __init__(self, before_death: Callable[[], None]) -> None:
        self.has_arrived = False
        self._before_death = before_death
        self._theirs: Any = _signal.SIG_DFL

    def watch(self, undo: ExitStack) -> None:
        if threading.current_thread() is threading.main_thread() and _is_handled(_get_handler(_SIGTERM)):
            self._replace(_get_handler(_SIGTERM))
        patch(undo, _signal, "getsignal", self._getting)
        patch(undo, _signal, "signal", self._setting)
        undo.callback(self._step_aside)

    def _step_aside(self) -> None:
        if _get_handler(_SIGTERM) == self._handle:
            _set_handler(_SIGTERM, self._theirs)

    def _seen(self, handler: Any) -> Any:
        return self._theirs if handler == self._handle else handler

    def _replace(self, handler: Any) -> Any:
        earlier = self._seen(_set_handler(_SIGTERM, self._handle if _is_handled(handler) else handler))
        self._theirs = handler
        return earlier

    def _getting(self, get: Callable[[int], Any]) -> Callable[[int], Any]:
        @functools.wraps(get)
        def getsignal(number: int, /) -> Any:
            return self._seen(get(number)) if number == _SIGTERM else get(number)

        return getsignal

    def _setting(self, put: Callable[[int, Any], Any]) -> Callable[[int, Any], Any]:
        @functools.wraps(put)
        def signal(number: int, handler: Any, /) -> Any:
            return self._replace(handler) if number == _SIGTERM else put(number, handler)

        return signal

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.has_arrived = True
        if callable(self._theirs):
            try:
                self._theirs(number, frame)
            except BaseException as error:
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # this frame stays out of it
                raise
            return
        _set_handler(_SIGTERM, _signal.SIG_DFL)
        if _postponing:
            _postponing[0].callback(os.kill, os.getpid(), number)
            return
        try:
            self._before_death()
        finally:
            os.kill(os.getpid(), number)


@contextmanager
def dying_afterwards() -> Iterator[None]:
    """A SIGTERM waits until the trial is closed. A launcher sends one just then, when a peer has failed."""
    with ExitStack() as afterwards:
        _postponing.append(afterwards)
        try:
            yield
        finally:
            _postponing.remove(afterwards)


@contextmanager
def dying_at_once() -> Iterator[None]:
    """While the main thread is stuck outside Python, our handler cannot run, and would keep the process from dying.

    Any thread may use this. A handler of the script's own stays.
    """
    is_ours = callable(_get_handler(_SIGTERM)) and _signal.getsignal(_SIGTERM) == _signal.SIG_DFL
    set_in_c = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(("PyOS_setsig", ctypes.pythonapi))
    handler = set_in_c(_SIGTERM, None) if is_ours else None
    try:
        yield
    finally:
        if is_ours and callable(_get_handler(_SIGTERM)):
            set_in_c(_SIGTERM, handler)


def _is_handled(handler: Any) -> bool:
    """Whether Python handles the signal: not if it is ignored, nor if C code installed the handler."""
    return callable(handler) or handler == _signal.SIG_DFL
