"""The events that tell where a worker's time and memory went, and where it stood still.

A frame is stored as `[file, line, function]`, and a stack innermost first.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from tensortap.core.format.events.base import UNKNOWN, Event, EventWithStep

StoredFrame = Sequence[Any]


@dataclass(frozen=True, kw_only=True)
class StackSamplesEvent(EventWithStep):
    """Samples of the stacks during the TRAIN steps in `range(step, until)`. An empty range follows the last step.

    Attributes:
        seconds: For each timed phase, the sampled seconds by the phase that the stack showed.
        sites: The commonest stacks. Each has its `seconds`, `phase`, `frames`, `inside`, some `activities`, and a
            `source`: `training` for the thread that trains, `thread` for another, or `loader` for a loader's process.
        loop: The script's functions that hold the training loop.
        thread: The identity of the thread that trains, as faulthandler writes it.
        loaders: The most processes that a data loader had.
    """

    type: ClassVar[str] = "stack_samples"
    until: int
    seconds: Mapping[str, Mapping[str, float]]
    sites: Sequence[Mapping[str, Any]]
    loop: Sequence[str]
    thread: int
    loaders: int
    cores: int


@dataclass(frozen=True, kw_only=True)
class StallEvent(Event):
    """The worker has made no progress for `seconds`. It is written again as that goes on, and the last stands.

    Attributes:
        since: The time of its last progress, which tells one stall from another.
        usual: The seconds of a usual step. Unknown before the first.
        phase, frames, inside, activities, collective: Where the training thread is, as in `core.stacks.Summary`.
        last_collective: The latest that the framework has started, with its number.
        others: Its other threads and its data loader's processes, each with `source`, `frames` and `inside`.
        cpu, bytes_moved: Lately, per second, with those of its child processes.
        wakes: Whether the training thread or a loader has run at all lately.
        places: How many of the script's lines it has been seen at lately.
        holds_gil: Whether a call held the GIL. Then this is written only afterwards, and has little but the place.
    """

    type: ClassVar[str] = "stall"
    since: float
    seconds: float
    usual: float = UNKNOWN
    phase: str
    frames: Sequence[StoredFrame]
    inside: StoredFrame | None = None
    activities: Sequence[str]
    collective: str
    last_collective: str = ""
    others: Sequence[Mapping[str, Any]] = ()
    cpu: float = UNKNOWN
    bytes_moved: float = UNKNOWN
    wakes: bool = True
    places: int = 1
    holds_gil: bool = False


@dataclass(frozen=True, kw_only=True)
class StallEndEvent(Event):
    """The stall that began at `since` ended after `seconds`."""

    type: ClassVar[str] = "stall_end"
    since: float
    seconds: float


@dataclass(frozen=True, kw_only=True)
class LastStackEvent(Event):
    """Where the worker was when it failed or was stopped. The members are those of `StallEvent`."""

    type: ClassVar[str] = "last_stack"
    frames: Sequence[StoredFrame]
    inside: StoredFrame | None = None
    activities: Sequence[str]
    collective: str


@dataclass(frozen=True, kw_only=True)
class RecompileEvent(Event):
    """A function has been compiled `count` times. `detail` is the latest reason, and `frame` its definition."""

    type: ClassVar[str] = "recompile"
    compiler: str
    frame: StoredFrame
    count: int
    detail: str


@dataclass(frozen=True, kw_only=True)
class MemoryEvent(Event):
    """What holds the memory: taken when it has kept growing, and when it has run out.

    Attributes:
        holders: The script's largest variables and growing containers. Each has its `name`, `bytes`, `items`, whether
            it holds `graphs`, its `most_items` if it has a bound, and the `frame` that adds to it if one was found.
        host, device: The bytes in use. `free_host` and `free_device` are what is left.
        error: The exception, if memory has run out.
    """

    type: ClassVar[str] = "memory"
    holders: Sequence[Mapping[str, Any]]
    host: float = UNKNOWN
    device: float = UNKNOWN
    free_host: float = UNKNOWN
    free_device: float = UNKNOWN
    error: str = ""
