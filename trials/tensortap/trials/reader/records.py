"""A tensor's records in one column, and how those of its shards become those of the whole."""

from __future__ import annotations

import dataclasses
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensortap.core.errors import ConfigError, FormatError
from tensortap.core.format.keys import Stream
from tensortap.core.format.segment import Column
from tensortap.core.format.tensors import LOCATION_FIELDS, read_tensor, readable_dtype, whole_array
from tensortap.core.modes import ModeKeys
from tensortap.core.statistics import Fields, Floats, merge_shards, summarize
from tensortap.core.stores import Store
from tensortap.trials.reader.timeline import Ints, is_ascending, pack, unpack

#: Only smdebug saved strings, and statistics with no shape.
TEXT = "string"
UNKNOWN_NDIM = -1


def has_shape(column: Column) -> bool:
    return column.ndim != UNKNOWN_NDIM


def has_values(column: Column) -> bool:
    return "value" in column.fields or LOCATION_FIELDS[0] in column.fields


class Records(ABC):
    """Rows sorted by `keys`, which are packed modes and steps."""

    column: Column
    keys: Ints
    fields: Fields

    @abstractmethod
    def take(self, rows: NDArray[Any]) -> Records: ...

    @abstractmethod
    def shape(self, row: int) -> tuple[int, ...]: ...

    @abstractmethod
    def value(self, row: int, store: Store) -> NDArray[Any]: ...

    def row(self, key: int) -> int | None:
        row = int(np.searchsorted(self.keys, key))
        return row if row < len(self.keys) and self.keys[row] == key else None

    def summary(self, row: int, groups: tuple[str, ...], store: Store) -> list[float]:
        """The fields of these groups, computed from the values."""
        return summary_of(self.column.name, self.value(row, store), groups)


def summary_of(name: str, value: NDArray[Any], groups: tuple[str, ...]) -> list[float]:
    if groups != ("value",):
        return summarize(value, groups, 1 if value.ndim > 3 else -1)
    if value.size != 1:
        raise ConfigError(f"{name} has shape {value.shape}. Name a statistic, as in series('mean').")
    return [float(abs(value.item()) if value.dtype.kind == "c" else value.item())]


@dataclass(frozen=True)
class Stored(Records):
    """Records in tensortap's format. A tensor merged from shards has `pieces`, row for row.

    The keys of TRAIN steps are `shift` above the stored ones.
    """

    stream: Stream
    column: Column
    keys: Ints
    shapes: Ints
    fields: Fields
    pieces: tuple[Stored, ...] = ()
    shift: int = 0

    @classmethod
    def of(cls, stream: Stream, column: Column, table: Floats, shift: int) -> Stored:
        steps = table[:, 1] + shift * (table[:, 0] == ModeKeys.TRAIN.value) if shift else table[:, 1]
        keys = pack(table[:, 0], steps)
        if not is_ascending(keys):
            keys, rows = np.unique(keys, return_index=True)
            table = table.take(rows, axis=0)
        sizes = table[:, 2 : 2 + column.ndim].T.copy()  # NumPy is far faster along the long axis
        fields = dict(zip(column.fields, table[:, 2 + column.ndim :].T, strict=True))
        return cls(stream, column, keys, sizes.astype(np.int64).T, {**fields, "count": sizes.prod(axis=0)}, (), shift)

    def take(self, rows: NDArray[Any]) -> Stored:
        fields = {name: values[rows] for name, values in self.fields.items()}
        pieces = tuple(piece.take(rows) for piece in self.pieces)
        return Stored(self.stream, self.column, self.keys[rows], self.shapes[rows], fields, pieces, self.shift)

    def shape(self, row: int) -> tuple[int, ...]:
        return tuple(self.shapes[row].tolist())

    def value(self, row: int, store: Store) -> NDArray[Any]:
        dtype = readable_dtype(self.column.dtype)
        if "value" in self.fields:
            with np.errstate(over="ignore"):
                return np.full(self.shape(row), self.fields["value"][row], dtype)
        if self.pieces:
            whole = whole_array(self.shape(row), dtype, store.location)
            for piece in self.pieces:
                if piece.column.shard is not None and piece.fields["count"][row]:
                    spans = zip(piece.column.shard.offset, piece.shape(row), strict=True)
                    part = np.atleast_1d(whole)[tuple(slice(start, start + size) for start, size in spans)]
                    if part.size != piece.fields["count"][row]:
                        raise FormatError(f"A shard of {self.column.name} lies outside it. Restore {store.location}.")
                    part[...] = piece.value(row, store)
            return whole
        location = {name: int(self.fields[name][row]) for name in LOCATION_FIELDS}
        mode, step = unpack(int(self.keys[row]))
        key = self.stream.tensors_key(mode, step - self.shift * (mode is ModeKeys.TRAIN), location["file"])
        return read_tensor(store, key, self.column.dtype, self.shape(row), location)


def join_shards(shards: Iterable[Stored]) -> list[Stored]:
    """The steps at which all pieces are there. Of pieces that several workers hold alike, one is taken."""
    layouts: dict[tuple[Any, ...], dict[tuple[int, ...], Stored]] = {}
    for records in shards:
        column = records.column
        if column.shard is not None and records.fields["count"].any():
            pieces = layouts.setdefault((column.dtype, column.fields, column.shard.shape), {})
            if len(records.keys) > len(pieces.setdefault(column.shard.offset, records).keys):
                pieces[column.shard.offset] = records
    return [_joined(list(pieces.values()), shape) for (_, _, shape), pieces in layouts.items()]


def _joined(pieces: Sequence[Stored], shape: tuple[int, ...]) -> Stored:
    keys = functools.reduce(np.intersect1d, (piece.keys for piece in pieces))
    aligned = tuple(piece.take(np.searchsorted(piece.keys, keys)) for piece in pieces)
    fields = merge_shards([piece.fields for piece in aligned])
    column = dataclasses.replace(pieces[0].column, shard=None)
    whole = Stored(pieces[0].stream, column, keys, np.tile(shape, (len(keys), 1)), fields, aligned)
    return whole.take(fields["count"] == math.prod(shape))
