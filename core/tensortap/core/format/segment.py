"""Segments: the statistics, scalars and events of many steps, in one safetensors file.

Each column is one tensor's records, contiguous, so a series is one ranged read per segment and merging segments is
joining bytes.
"""

from __future__ import annotations

import dataclasses
import json
import math
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from tensortap.core.errors import FormatError
from tensortap.core.format import VERSION, container, limits
from tensortap.core.format.events.base import GapEvent, to_stored
from tensortap.core.format.keys import SegmentKey, Stream
from tensortap.core.format.markers import check_version
from tensortap.core.format.tensors import LOCATION_FIELDS
from tensortap.core.kinds import Kind, TensorInfo
from tensortap.core.statistics import HISTOGRAM, STATISTICS, Floats
from tensortap.core.stores import FolderStore, Readable
from tensortap.core.stores.ahead import ReadAhead
from tensortap.core.stores.folder import write_all

STEP_FIELDS = ("mode", "step", "global_step", "time", "skipped")
_COPY_BYTES = 1 << 20
#: Shared among the segments of a merge.
_READ_AHEAD_BYTES = 16 << 20


@dataclass(frozen=True)
class Shard:
    """Where a worker's piece lies in a tensor that is split over workers."""

    shape: tuple[int, ...]
    offset: tuple[int, ...]


@dataclass(frozen=True)
class Column:
    """A record is float64s: the mode, the step, the `ndim` sizes of the tensor, and then the `fields`."""

    name: str
    dtype: str
    ndim: int
    fields: tuple[str, ...]
    shard: Shard | None = None

    @property
    def width(self) -> int:
        return 2 + self.ndim + len(self.fields)


@dataclass(frozen=True)
class Listed:
    """A tensor's entry in the catalogue: what it is, its collections, and the statistics that they ask for."""

    info: TensorInfo
    collections: tuple[str, ...] = ()
    statistics: tuple[str, ...] = ()


@dataclass
class Contents:
    """All of a segment but its columns. `progress` counts the steps taken in each mode, saved or not."""

    steps: Floats
    tensors: dict[str, Listed] = field(default_factory=dict)
    events: list[dict[str, Any]] = field(default_factory=list)
    progress: dict[str, int] = field(default_factory=dict)

    @classmethod
    def joined(cls, parts: Sequence[Contents]) -> Contents:
        return cls(
            np.concatenate([np.empty((0, len(STEP_FIELDS))), *(part.steps for part in parts)]),
            {name: listed for part in parts for name, listed in part.tensors.items()},
            [event for part in parts for event in part.events],
            {mode: count for part in parts for mode, count in part.progress.items()},
        )


@dataclass(frozen=True)
class Block:
    """Where a column's records lie in a segment."""

    start: int
    size: int
    checksum: int


@dataclass(frozen=True)
class Segment:
    key: SegmentKey
    contents: Contents
    blocks: Mapping[Column, Block]


def write_segment(
    store: FolderStore, stream: Stream, number: int, contents: Contents, columns: Mapping[Column, bytes]
) -> SegmentKey:
    sizes = {column: (len(data), container.checksum(data)) for column, data in columns.items()}
    return _write(store, stream, (number, number), contents, sizes, lambda column: [columns[column]])


def merge_segments(
    store: FolderStore, keys: Sequence[SegmentKey], before_piece: Callable[[], None] = lambda: None
) -> SegmentKey:
    """Replaces consecutive segments with one, a megabyte at a time.

    The new segment is whole before any old one goes, and readers pass over segments that another one covers, so a
    crash at any point loses and doubles nothing. `before_piece` may raise, to leave the segments as they are.
    """
    contents = Contents.joined([])
    places: dict[Column, list[tuple[SegmentKey, Block]]] = {}
    readers = {key: ReadAhead(store, str(key), min(_COPY_BYTES, _READ_AHEAD_BYTES // len(keys))) for key in keys}
    for key in keys:
        segment = read_segment(store, key)
        contents = Contents.joined([contents, segment.contents])
        for column, block in segment.blocks.items():
            places.setdefault(column, []).append((key, block))

    def pieces(column: Column) -> Iterator[bytes]:
        for key, block in places[column]:
            checksums = []
            stop = block.start + block.size
            for start in range(block.start, stop, _COPY_BYTES):
                before_piece()
                yield (piece := readers[key].read(start, min(start + _COPY_BYTES, stop)))
                checksums.append(container.checksum(piece))
            _verify(container.add_checksums(checksums) == block.checksum, store, key, column)

    sizes = {
        column: (sum(block.size for _, block in found), container.add_checksums(block.checksum for _, block in found))
        for column, found in places.items()
    }
    merged = _write(store, keys[0].stream, (keys[0].first, keys[-1].last), contents, sizes, pieces)
    for key in keys:
        store.delete(str(key))
    return merged


def _write(
    store: FolderStore,
    stream: Stream,
    flushes: tuple[int, int],
    contents: Contents,
    sizes: Mapping[Column, tuple[int, int]],
    pieces: Callable[[Column], Iterable[bytes]],
) -> SegmentKey:
    layouts = {fields: number for number, fields in enumerate(dict.fromkeys(column.fields for column in sizes))}
    description = {
        "format": VERSION,
        "layouts": list(layouts),
        "columns": [
            [c.name, c.dtype, c.ndim, layouts[c.fields], checksum, c.shard and [c.shard.shape, c.shard.offset]]
            for c, (_, checksum) in sizes.items()
        ],
        "tensors": [_listed_to_json(listed) for listed in contents.tensors.values()],
        "events": contents.events,
        "progress": contents.progress,
    }
    entries = [("steps", "F64", contents.steps.shape, contents.steps.nbytes)]
    for number, (column, (size, _)) in enumerate(sizes.items()):
        entries.append((str(number), "F64", (size // (8 * column.width), column.width), size))
    metadata = {"tensortap": json.dumps(description, separators=(",", ":"), default=str)}
    head = container.header(entries, metadata) + contents.steps.astype("<f8").tobytes()
    key = SegmentKey(stream, *flushes, len(head), zlib.crc32(head))
    with store.create(str(key)) as file:
        pending = bytearray(head)
        for column in sizes:
            for piece in pieces(column):
                pending += piece
                if len(pending) >= _COPY_BYTES:
                    write_all(file, bytes(pending))
                    pending.clear()
        write_all(file, bytes(pending))
        if key.first < key.last:  # its parts are deleted next, so a power cut must not find it only in memory
            os.fsync(file.fileno())
    return key


def read_segment(store: Readable, key: SegmentKey) -> Segment:
    """Reads a segment's header with one ranged read. The columns are read later."""
    place = f"{store.location}/{key}"
    if key.head > limits.HEAD_BYTES:
        raise FormatError(f"{place} has a header of {key.head} bytes; the limit is {limits.HEAD_BYTES}. Remove it.")
    head = store.read(str(key), 0, key.head)
    if len(head) != key.head or zlib.crc32(head) != key.crc:
        raise FormatError(f"{place} is damaged or cut short: its header fails its checksum. Restore it from a copy.")
    try:
        return Segment(key, *_parse_head(head, place))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise _foreign(place, error) from None


def _parse_head(head: bytes, place: str) -> tuple[Contents, dict[Column, Block]]:
    table, start = container.parse_header(head)
    description = check_version(limits.parse_json(table["__metadata__"]["tensortap"]), place)
    layouts = [limits.check_fields(fields, LOCATION_FIELDS) for fields in description["layouts"]]
    tensors = {listed.info.name: listed for listed in _all_listed(json.dumps(description["tensors"]))}
    blocks = {}
    for number, (name, dtype, ndim, layout, checksum, shard) in enumerate(description["columns"]):
        ndim = limits.count(ndim, limits.DIMENSIONS)
        column = Column(limits.typed(name, str), limits.typed(dtype, str), ndim, layouts[layout], _shard(shard, ndim))
        begin, end = map(limits.count, table[str(number)]["data_offsets"])
        if end < begin or (end - begin) % (8 * column.width):
            raise ValueError(f"the records of column {number} do not fill their space")
        blocks[column] = Block(start + begin, end - begin, limits.typed(checksum, int))
    if tensors.keys() - {column.name for column in blocks}:
        raise ValueError("a listed tensor has no column")
    steps = np.frombuffer(head[start:], "<f8").reshape(-1, len(STEP_FIELDS))
    limits.check_steps(steps[:, :4])
    progress = {mode: limits.count(count) for mode, count in description["progress"].items()}
    return Contents(steps, tensors, list(map(_event, description["events"])), progress), blocks


def _event(event: Any) -> dict[str, Any]:
    try:
        return limits.check_event(event)
    except ValueError as error:
        return to_stored(GapEvent(what="An event", reason=f"It is left out, since {error}."), 0)


def _shard(entry: Any, ndim: int) -> Shard | None:
    if entry is None:
        return None
    shape, offset = (tuple(map(limits.count, sizes)) for sizes in entry)
    if not len(shape) == len(offset) == ndim or math.prod(max(size, 1) for size in shape) > limits.ELEMENTS:
        raise ValueError(f"a shard does not fit its column, or is of more than {limits.ELEMENTS} elements")
    return Shard(shape, offset)


def read_column(store: Readable, segment: Segment, column: Column) -> Floats:
    block = segment.blocks[column]
    data = store.read(str(segment.key), block.start, block.start + block.size)
    _verify(len(data) == block.size and container.checksum(data) == block.checksum, store, segment.key, column)
    return records_in(data, column, f"{store.location}/{segment.key}")


def records_in(data: bytes, column: Column, place: str) -> Floats:
    table = np.frombuffer(data, "<f8").reshape(-1, column.width)
    try:
        limits.check_records(table, column.ndim, "value" in column.fields)
        if LOCATION_FIELDS[0] in column.fields:
            limits.check_places(table[:, [2 + column.ndim + column.fields.index(name) for name in LOCATION_FIELDS]])
    except ValueError as error:
        raise _foreign(place, error) from None
    return table


def _foreign(place: str, error: Exception) -> FormatError:
    cause = str(error) if type(error) is ValueError else repr(error)
    return FormatError(f"{place} is not a tensortap segment: {cause[:200]}. Move it out of the trial.")


def _verify(intact: bool, store: Readable, key: SegmentKey, column: Column) -> None:
    if not intact:
        raise FormatError(
            f"{store.location}/{key} is damaged or cut short: {column.name} fails its checksum. Restore it from a copy."
        )


_INFO_TYPES = {
    field.name: str if field.default is dataclasses.MISSING else type(field.default)
    for field in dataclasses.fields(TensorInfo)
}


def _listed_to_json(listed: Listed) -> dict[str, Any]:
    entry = {**vars(listed.info), "collections": listed.collections, "statistics": ",".join(listed.statistics)}
    return {key: value for key, value in entry.items() if value}


@lru_cache(maxsize=2)
def _all_listed(text: str) -> tuple[Listed, ...]:
    """Most segments of a run list the same tensors."""
    return tuple(map(_listed_from_json, json.loads(text)))


def _listed_from_json(entry: Mapping[str, Any]) -> Listed:
    members: dict[str, Any] = {key: limits.typed(entry[key], _INFO_TYPES[key]) for key in entry.keys() & _INFO_TYPES}
    info = TensorInfo(**{"name": "", **members, "kind": Kind(entry["kind"])})
    collections = tuple(limits.typed(name, str) for name in entry.get("collections", ()))
    asked = entry.get("statistics", "").split(",")
    return Listed(info, collections, tuple(name for name in asked if name in STATISTICS or name == HISTOGRAM))
