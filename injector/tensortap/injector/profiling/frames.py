"""Reads running frames, without running any of their code."""

from __future__ import annotations

import dis
import functools
import gc
import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate, chain, repeat, starmap, takewhile
from operator import attrgetter, methodcaller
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


def _lazily_current_frames() -> Iterator[dict[int, FrameType]]:
    """For a chain of iterators that are all written in C. No other thread runs while one call consumes those.

    Python code could lose the GIL while it holds a frame, and so keep that frame's tensors past its return. Here
    only an audit hook can, and for milliseconds.
    """
    return starmap(sys._current_frames, [()])


def innermost_codes() -> dict[int, CodeType]:
    """The code that each thread is in."""
    pairs = chain.from_iterable(map(dict.items, _lazily_current_frames()))
    in_turn: Iterator[Any] = chain.from_iterable(pairs)  # a thread, its frame, the next thread, and so on
    with _without_collections():
        return dict(zip(in_turn, map(attrgetter("f_code"), in_turn), strict=True))


def stack_of(thread: int | None) -> tuple[tuple[Frame, ...], CodeType | None]:
    """A thread's stack and its innermost code. Both are empty if there is no such thread."""
    innermost: Iterator[Any] = map(methodcaller("get", thread), _lazily_current_frames())
    frames = takewhile(bool, accumulate(chain(innermost, repeat("f_back")), getattr))
    with _without_collections():
        places = list(map(attrgetter("f_code", "f_lineno"), frames))[:_DEEPEST]
    stack = tuple([Frame(code.co_filename, line or code.co_firstlineno, code.co_name) for code, line in places])
    return stack, places[0][0] if places else None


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
