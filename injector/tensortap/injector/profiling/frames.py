"""Reads running frames, without running any of their code."""

from __future__ import annotations

import dis
import functools
import gc
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

from tensortap.core.stacks import Frame

#: Calls that have no frame of their own, by what they show.
_CALLS = {
    **dict.fromkeys(("to", "cuda", "pin_memory"), "copy"),
    **dict.fromkeys(("item", "tolist", "cpu", "synchronize", "_cuda_synchronize"), "device_wait"),
    "sleep": "sleep",
}
_DEEPEST = 256


@contextmanager
def _without_collections() -> Iterator[None]:
    """Before Python 3.12, making the object of another thread's frame can start a garbage collection.

    That can deadlock. If it runs Python, as JAX's callback does, the other thread can meanwhile free the frame.
    """
    if sys.version_info >= (3, 12) or not gc.isenabled():
        yield
        return
    try:
        gc.disable()
        yield
    finally:
        gc.enable()


def current_frames() -> dict[int, FrameType]:
    """Each thread's innermost frame."""
    with _without_collections():
        return sys._current_frames()


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def stack_of(frame: FrameType | None) -> tuple[Frame, ...]:
    stack: list[Frame] = []
    with _without_collections():
        while frame is not None and len(stack) < _DEEPEST:
            code = frame.f_code
            stack.append(Frame(code.co_filename, frame.f_lineno or code.co_firstlineno, code.co_name))
            frame = frame.f_back
    return tuple(stack)


def current_stacks(is_wanted: Callable[[int, CodeType], bool]) -> dict[int, tuple[tuple[Frame, ...], CodeType]]:
    """The stack and innermost code of each thread that is wanted, going by its ident and that code.

    No frame is kept, since it would keep its tensors past its return. Nor may a variable here hold the frames: this
    function's own is among them, and the cycle would last until a garbage collection.
    """
    return {
        ident: (stack_of(frame), frame.f_code)
        for ident, frame in current_frames().items()
        if is_wanted(ident, frame.f_code)
    }


def calls_at(code: CodeType, line: int) -> frozenset[str]:
    """What the calls on a line show: a `copy` to a device, a `device_wait` or a `sleep`."""
    return _calls_by_line(code).get(line, frozenset()) if _CALLS.keys() & code.co_names else frozenset()


@functools.lru_cache(maxsize=256)
def _calls_by_line(code: CodeType) -> dict[int, frozenset[str]]:
    starts = dict(dis.findlinestarts(code))
    found: dict[int, frozenset[str]] = {}
    line = 0
    for instruction in dis.get_instructions(code):
        line = starts.get(instruction.offset) or line
        if instruction.opcode in dis.hasname and instruction.argval in _CALLS:
            found[line] = found.get(line, frozenset()) | {_CALLS[instruction.argval]}
    return found


def variables_of(frame: FrameType) -> dict[str, Any]:
    """A frame's local variables, and the global ones of its module."""
    local = frame.f_locals
    variables = {name: value for name, value in {**frame.f_globals, **local}.items() if not name.startswith("__")}
    # Before Python 3.13 this is a snapshot that stays with the frame, and would keep a graph or a model alive.
    if type(local) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED and sys.getrefcount(local) <= 3:
        local.clear()
    return variables
