"""Finds which of the script's variables hold memory. It runs none of the script's code, and keeps no reference."""

from __future__ import annotations

import functools
import gc
import itertools
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from tensortap.core.stacks import Frame
from tensortap.injector.profiling.frames import variables_of
from tensortap.injector.profiling.framework import Block, Framework

_DEEPEST = 10
_MOST_SECONDS = 0.25
#: A longer container is measured by this many of its last items, unless it holds the script's objects.
_SAMPLED_ITEMS = 8
_MOST_ITEMS = 256
_CONTAINERS = (list, tuple, deque, set, frozenset, dict)
_FLAT = (bytes, bytearray, str, float, int)
_CACHED_FUNCTION = type(functools.cache(len))


@dataclass
class Holder:
    """A variable, or a container or a tensor behind one.

    Attributes:
        name: As the script would write it, such as `self.history['loss']`.
        items: A container's length, or the number of nodes in a tensor's graph.
        most_items: The bound of a container that has one.
        scope: The function whose variable it is.
    """

    name: str
    scope: Frame
    bytes: float = 0
    items: int = 0
    graphs: bool = False
    most_items: int | None = None
    is_variable: bool = False


def find_holders(frames: Iterable[FrameType], framework: Framework) -> list[Holder]:
    """Memory that several hold counts for the first: the script's outermost frames, then those of libraries."""
    walk = _Walk(framework)
    scopes = [(Frame(f.f_code.co_filename, f.f_code.co_firstlineno, f.f_code.co_name), f) for f in frames][::-1]
    for origin in ("script", "library"):
        for scope, frame in scopes:
            if scope.origin == origin:
                walk.variables(scope, variables_of(frame), None if origin == "script" else frame.f_code.co_varnames)
    return walk.holders


class _Walk:
    def __init__(self, framework: Framework) -> None:
        self.holders: list[Holder] = []
        self._framework = framework
        self._seen: set[Any] = set()
        self._deadline = time.thread_time() + _MOST_SECONDS
        self._scope = Frame("", 0, "")

    def variables(self, scope: Frame, variables: dict[str, Any], only: Iterable[str] | None) -> None:
        self._scope = scope
        for name in variables if only is None else variables.keys() & set(only):
            holder = self._measure(name, variables[name], 0, is_listed=True)
            holder.is_variable = True
            if holder.bytes and not holder.items:
                self.holders.append(holder)

    def _measure(self, name: str, value: Any, depth: int, is_listed: bool) -> Holder:
        """Not `is_listed` are the items of a long container, which stand for all of it."""
        holder = Holder(name, self._scope)
        kind = type(value)
        if id(value) in self._seen or depth > _DEEPEST or value is None or time.thread_time() > self._deadline:
            return holder
        if kind in _FLAT:
            holder.bytes = sys.getsizeof(value) * self._is_new(id(value))
            return holder
        self._seen.add(id(value))
        if (blocks := self._blocks_of(value)) is not None:
            for block in blocks:
                if self._is_new(block.key):
                    holder.bytes += block.size
                    holder.items += block.is_of_graph
            holder.graphs = holder.items > 0
        else:
            members, count, is_sample = _members(name, value, holder)
            parts = [self._measure(*member, depth + 1, is_listed and not is_sample) for member in members]
            holder.bytes = sum(part.bytes for part in parts) * (count / len(parts) if parts else 0)
            holder.graphs = any(part.graphs for part in parts)
        if holder.items and is_listed:
            self.holders.append(holder)
        return holder

    def _is_new(self, key: Any) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

    def _blocks_of(self, value: Any) -> Iterator[Block] | None:
        if not issubclass(type(value), np.ndarray):
            return self._framework.blocks_of(value)
        while issubclass(type(value.base), np.ndarray):
            value = value.base
        is_file = issubclass(type(value), np.memmap)
        return iter([Block(("address", value.__array_interface__["data"][0]), 0 if is_file else value.nbytes)])


def _members(name: str, value: Any, holder: Holder) -> tuple[list[tuple[str, Any]], int, bool]:
    """The members to measure, the number that they stand for, and whether they are a sample. Fills in the `holder`."""
    if type(value) is _CACHED_FUNCTION:
        holder.items = value.cache_info().currsize
        holder.most_items = value.cache_info().maxsize
        parts = [one for one in gc.get_referents(value) if one is not value.__dict__ and not callable(one)]
        return [(name, one) for one in parts[:_MOST_ITEMS]], len(parts), True
    base: Any = next((one for one in _CONTAINERS if issubclass(type(value), one)), None)
    if base is None:
        members = [(f"{name}.{key}", one) for key, one in itertools.islice(_attributes(value).items(), _MOST_ITEMS)]
        return members, len(members), False
    holder.items = count = base.__len__(value)
    holder.most_items = value.maxlen if type(value) is deque else None
    keyed: Iterable[tuple[Any, Any]]
    if base is dict:
        keyed = dict.items(value).__reversed__()
    elif base in (list, deque):
        keyed = zip(range(count - 1, -1, -1), base.__reversed__(value), strict=False)
    else:
        keyed = enumerate(base.__iter__(value))
    latest = list(itertools.islice(keyed, _MOST_ITEMS))
    is_sample = count > _MOST_ITEMS or (count > _SAMPLED_ITEMS and not all(type(key) is str for key, _ in latest))
    shown = latest[:_SAMPLED_ITEMS] if is_sample else latest
    return [(_item_name(name, key), one) for key, one in shown], count, is_sample


def _item_name(name: str, key: object) -> str:
    if name.endswith("._modules") and type(key) is str:
        return f"{name.removesuffix('._modules')}.{key}"
    is_plain = type(key) is int or (type(key) is str and key.replace("/", "_").isidentifier() and len(key) < 24)
    return f"{name}[{key!r}]" if is_plain else f"{name}[...]"


def _attributes(value: Any) -> dict[str, Any]:
    """Those of an object, and of the script's own modules, classes and functions."""
    kind = type(value)
    if kind is MethodType:
        return {"__self__": value.__self__}
    if kind is FunctionType:
        if not _is_own(value.__code__.co_filename):
            return {}
        arguments = value.__code__.co_varnames[: value.__code__.co_argcount]
        found = dict(zip(reversed(arguments), reversed(value.__defaults__ or ()), strict=False))
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # an empty cell
                found[name] = cell.cell_contents
        return found
    try:
        members = (type if issubclass(kind, type) else object).__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return {}
    if issubclass(kind, type | ModuleType):
        module = sys.modules.get(members.get("__module__")) if issubclass(kind, type) else value
        if type(module) is not ModuleType or not _is_own(vars(module).get("__file__") or "<frozen >"):
            return {}
    elif kind.__module__.startswith("tensortap."):
        return {}
    return {key: one for key, one in list(members.items()) if type(key) is str and not key.startswith("__")}


def _is_own(path: str) -> bool:
    return Frame(path, 0, "").origin == "script"
