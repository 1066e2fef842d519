"""What the profiler asks of a framework."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import Any, NamedTuple, Protocol


class DeviceEvent(Protocol):
    """A mark in a device's queue, as `torch.cuda.Event` is."""

    def query(self) -> bool: ...

    def elapsed_time(self, end_event: Any) -> float: ...


class Block(NamedTuple):
    """Memory that a tensor keeps alive. `key` is the same for all that share it."""

    key: Any
    size: int
    is_of_graph: bool = False


class Compiled(NamedTuple):
    """A function that has been compiled `times` times, the last for this `reason`."""

    compiler: str
    code: CodeType
    times: int
    reason: str


class Framework:
    """An adapter overrides what its framework can tell. Nothing here may wait for a device or run the script's code."""

    def rank_and_size(self) -> tuple[int, int]:
        return 0, 1

    def is_on_device(self) -> bool:
        return False

    def device_event(self) -> DeviceEvent | None:
        """Puts a mark in the device's queue. None where that cannot be done now."""
        return None

    def device_bytes(self) -> float:
        """The device memory that tensors hold."""
        return math.nan

    def device_capacity(self) -> float:
        return math.nan

    def blocks_of(self, value: object) -> Iterator[Block] | None:
        """None if the value is no tensor of this framework."""
        return None

    def compiled(self) -> Iterable[Compiled]:
        return ()

    def last_collective(self) -> str:
        return ""

    def start_own_profiler(self, path: str) -> Callable[[], None] | None:
        """Starts the framework's profiler, and returns what stops it and writes files whose paths begin with `path`.

        None if there is none, or the script is using it.
        """
        return None
