"""The names of a trial's objects. One listing of `index/` tells a reader who wrote what, and who is still alive."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from tensortap.core.modes import ModeKeys

INDEX = "index"
TENSORS = "tensors"
#: Where event files go, unless the config names another place.
TENSORBOARD = "tensorboard"
STACKS = "stacks.txt"

_STREAM = r"(\d{13})-([0-9a-f]{8})-(worker|host)(\d{1,6})of(\d{1,6})-([0-9a-f]{4})(?:-([1-9]\d{0,8}))?(-alone)?"
_KEY = re.compile(rf"index/{_STREAM}\.(.+)", re.ASCII)
_SEGMENT = re.compile(r"(\d{9})-(\d{9})-(\d{1,12})-([0-9a-f]{8})\.safetensors", re.ASCII)
_BEAT = re.compile(r"alive-(\d{13})", re.ASCII)
_UNWRITTEN = re.compile(r"unwritten-(\d{9})-(E[A-Z0-9]{1,20})", re.ASCII)
_LOST_FILES = re.compile(r"lost-(\d{9})", re.ASCII)


def new_token() -> str:
    """What the processes of one launch have in common."""
    return os.urandom(4).hex()


def _now() -> int:
    return time.time_ns() // 1_000_000


@dataclass(frozen=True, order=True)
class Stream:
    """What one process writes in one attempt: a `worker` that trains, or the supervisor of a `host`.

    `turn` counts the attempts that the process has ended before, by training fresh models in turn. A worker that
    `is_alone` is an attempt by itself, whatever other processes train beside it, as in a parallel grid search.
    """

    started: int
    token: str
    role: str
    rank: int
    size: int
    nonce: str
    turn: int = 0
    is_alone: bool = False

    @classmethod
    def new(cls, token: str, role: str, rank: int = 0, size: int = 1) -> Stream:
        return cls(_now(), token, role, rank, size, os.urandom(2).hex())

    def __str__(self) -> str:
        name = f"{self.started:013d}-{self.token}-{self.role}{self.rank}of{self.size}-{self.nonce}"
        turn = f"-{self.turn}" if self.turn else ""
        return f"{name}{turn}-alone" if self.is_alone else f"{name}{turn}"

    @property
    def start_key(self) -> str:
        return f"{INDEX}/{self}.start.json"

    @property
    def end_key(self) -> str:
        return f"{INDEX}/{self}.end.json"

    @property
    def stacks_key(self) -> str:
        """Unlike other objects, it is rewritten: it is empty unless the worker stands still or has died."""
        return f"{INDEX}/{self}.{STACKS}"

    def beat_key(self) -> str:
        return f"{INDEX}/{self}.alive-{_now():013d}"

    def unwritten_key(self, flush: int, cause: str) -> str:
        return f"{INDEX}/{self}.unwritten-{flush:09d}-{cause}"

    def lost_files_key(self, count: int) -> str:
        return f"{INDEX}/{self}.lost-{count:09d}"

    @property
    def tensors_folder(self) -> str:
        return f"{TENSORS}/{self}"

    def tensors_key(self, mode: ModeKeys, step: int, file: int) -> str:
        return f"{self.tensors_folder}/{file:09d}-{mode.name.lower()}-{step}.safetensors"


@dataclass(frozen=True)
class SegmentKey:
    """A segment holds flushes `first` to `last`. Its first `head` bytes, with that CRC-32, describe the rest."""

    stream: Stream
    first: int
    last: int
    head: int
    crc: int

    def __str__(self) -> str:
        return f"{INDEX}/{self.stream}.{self.first:09d}-{self.last:09d}-{self.head}-{self.crc:08x}.safetensors"


@dataclass
class StreamListing:
    """What the index holds of one stream. `superseded` keys add nothing to the others, and may be deleted.

    Attributes:
        unwritten: The latest flush that could not be written, and the name of the error, such as `ENOSPC`.
        lost_files: The number of files of full tensors that the store lost after their upload.
    """

    stream: Stream
    started: bool = False
    ended: bool = False
    has_stacks: bool = False
    beat: str | None = None
    segments: list[SegmentKey] = field(default_factory=list)
    superseded: list[str] = field(default_factory=list)
    unwritten: tuple[int, str] | None = None
    lost_files: int = 0

    @property
    def flushes(self) -> int:
        """The number of flushes up to the end of the last segment."""
        return self.segments[-1].last + 1 if self.segments else 0

    def missing_flushes(self, written: int = 0) -> list[range]:
        """The flushes that no segment holds. `written` is their number, where that is known."""
        starts = [0, *(key.last + 1 for key in self.segments)]
        stops = [*(key.first for key in self.segments), written]
        return [range(start, stop) for start, stop in zip(starts, stops, strict=True) if start < stop]

    @property
    def last_seen(self) -> float:
        """Seconds since the epoch, by the writer's clock."""
        return (int(self.beat[-13:]) if self.beat else self.stream.started) / 1000

    def current_keys(self) -> list[str]:
        """The keys in the order in which to copy them: a reader that finds the end marker has found everything."""
        keys = [self.stream.start_key] if self.started else []
        keys += [str(segment) for segment in self.segments]
        keys += [self.stream.stacks_key] if self.has_stacks and not self.ended else []
        keys += [self.stream.unwritten_key(*self.unwritten)] if self.unwritten else []
        keys += [self.stream.lost_files_key(self.lost_files)] if self.lost_files else []
        return keys + ([self.stream.end_key] if self.ended else [self.beat] if self.beat else [])


def parse_index(keys: Iterable[str]) -> list[StreamListing]:
    """The streams that these keys belong to, oldest first. Keys that are not ours are passed over."""
    listings: dict[Stream, StreamListing] = {}
    for key in sorted(keys):
        if not (match := _KEY.fullmatch(key)):
            continue
        started, token, role, rank, size, nonce, turn, alone, rest = match.groups()
        stream = Stream(int(started), token, role, int(rank), int(size), nonce, int(turn or 0), bool(alone))
        listing = listings.setdefault(stream, StreamListing(stream))
        listing.started |= rest == "start.json"
        listing.ended |= rest == "end.json"
        listing.has_stacks |= rest == STACKS
        if _BEAT.fullmatch(rest):
            listing.superseded += [listing.beat] if listing.beat else []
            listing.beat = key
        elif parts := _SEGMENT.fullmatch(rest):
            listing.segments.append(SegmentKey(stream, int(parts[1]), int(parts[2]), int(parts[3]), int(parts[4], 16)))
        elif parts := _UNWRITTEN.fullmatch(rest):
            listing.superseded += [stream.unwritten_key(*listing.unwritten)] if listing.unwritten else []
            listing.unwritten = int(parts[1]), parts[2]
        elif parts := _LOST_FILES.fullmatch(rest):
            listing.lost_files = int(parts[1])
    for listing in listings.values():
        _set_aside_superseded(listing)
    return [listings[stream] for stream in sorted(listings)]


def in_copy_order(listings: Iterable[StreamListing]) -> list[StreamListing]:
    """A supervisor's end marker vouches for its workers, so it goes after theirs."""
    return sorted(listings, key=lambda listing: listing.stream.role == "host")


def _set_aside_superseded(listing: StreamListing) -> None:
    current: list[SegmentKey] = []
    for segment in sorted(listing.segments, key=lambda segment: (segment.first, -segment.last)):
        if current and segment.last <= current[-1].last:
            listing.superseded.append(str(segment))
        else:
            current.append(segment)
    listing.segments = current
    if listing.ended and listing.beat:
        listing.superseded.append(listing.beat)
    if listing.ended and listing.has_stacks:
        listing.superseded.append(listing.stream.stacks_key)
