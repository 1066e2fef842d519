"""One worker's stream, as far as it has been written."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import cached_property

import numpy as np

from tensortap.core.errors import FormatError, NewerFormat
from tensortap.core.format.keys import SegmentKey, StreamListing
from tensortap.core.format.segment import Column, Contents, Segment, read_column, read_segment
from tensortap.core.format.usage import USAGE
from tensortap.core.statistics import Fields, Floats
from tensortap.core.stores import Store
from tensortap.trials.reader import resuming
from tensortap.trials.reader.cache import CachedReads, in_parallel
from tensortap.trials.reader.following import KnownColumns
from tensortap.trials.reader.records import Stored

_COLUMNS_KEPT = 8


class Worker:
    """A snapshot: refreshing a trial makes new workers, which take over what was already read.

    With `is_rerun`, the path has an earlier attempt, whose checkpoint this one may have started from.
    """

    def __init__(
        self,
        name: str,
        listing: StreamListing,
        store: Store,
        reads: CachedReads,
        earlier: Worker | None,
        is_rerun: bool,
    ) -> None:
        self._is_rerun = is_rerun
        self._known: KnownColumns = earlier._known if earlier else KnownColumns()
        self.name = name
        self.listing = listing
        self._store = store
        self._reads = reads
        self._recent: dict[Column, Stored] = {}
        known = earlier._headers if earlier else {}
        read_up_to = max((key.last for key in known), default=-1)
        reads.in_part.update(str(key) for key in listing.segments if key not in known and key.first <= read_up_to)
        self._headers: dict[SegmentKey, Segment | FormatError] = {k: known[k] for k in listing.segments if k in known}

    @cached_property
    def _segments(self) -> list[Segment]:
        unread = [key for key in self.listing.segments if key not in self._headers]
        for key, header in zip(unread, in_parallel(self._read_header, unread, self._store), strict=True):
            self._headers[key] = header
            if isinstance(header, FormatError):
                warnings.warn(f"{header} The steps in it are left out.", stacklevel=2)
        for flushes in self.listing.missing_flushes():
            if flushes.start:  # in the middle of a series, where it is easy to overlook
                warnings.warn(f"{self._describe_loss(flushes)} Their steps are left out.", stacklevel=2)
        return [header for key in self.listing.segments if isinstance(header := self._headers[key], Segment)]

    def _read_header(self, key: SegmentKey) -> Segment | FormatError:
        try:
            return read_segment(self._reads, key)
        except NewerFormat:
            raise
        except FormatError as error:
            return error

    @cached_property
    def _lined_up(self) -> tuple[Contents, int]:
        stored = Contents.joined([segment.contents for segment in self._segments])
        first = resuming.first_step(stored) if self._is_rerun else 0
        return resuming.shifted(stored, first), first

    @property
    def contents(self) -> Contents:
        return self._lined_up[0]

    def losses(self, written: int) -> list[str]:
        """A sentence for each run of flushes that is missing. `written` is their number, where that is known."""
        return [self._describe_loss(flushes) for flushes in self.listing.missing_flushes(written)]

    def _describe_loss(self, flushes: range) -> str:
        return f"Flushes {flushes[0]} to {flushes[-1]} of {self.listing.stream} are not in the trial."

    @cached_property
    def damage(self) -> list[str]:
        """The error of each segment that cannot be read."""
        unreadable = self._headers.keys() - {segment.key for segment in self._segments}
        return [str(self._headers[key]) for key in self.listing.segments if key in unreadable]

    @cached_property
    def columns(self) -> dict[str, dict[Column, list[Segment]]]:
        by_name: dict[str, dict[Column, list[Segment]]] = {}
        for segment in self._segments:
            for column in segment.blocks:
                by_name.setdefault(column.name, {}).setdefault(column, []).append(segment)
        return by_name

    def records(self, name: str, wanted: Callable[[Column], bool]) -> list[Stored]:
        """A tensor's records, with one ranged read for each segment that has a wanted column."""
        return [self._records(column) for column in self.columns.get(name, {}) if wanted(column)]

    def usage(self, column: Column = USAGE) -> Fields:
        """The `step` and the fields of a usage column, in the order of time. Empty if the stream has none."""
        if column not in self.columns.get(column.name, ()):
            return {}
        table = self._table(column)
        return {"step": table[:, 1] + self._lined_up[1], **dict(zip(column.fields, table[:, 2:].T, strict=True))}

    def _records(self, column: Column) -> Stored:
        """The last few are kept, or a loop over a tensor's steps would sort all of them at each."""
        if (found := self._recent.get(column)) is None:
            found = Stored.of(self.listing.stream, column, self._table(column), self._lined_up[1])
            self._recent = {**dict(list(self._recent.items())[1 - _COLUMNS_KEPT :]), column: found}
        return found

    def _table(self, column: Column) -> Floats:
        segments = self.columns[column.name][column]
        table = self._known.extended(column, segments, self._reads, self._store)
        if table is None:
            table = np.concatenate(
                in_parallel(lambda one: read_column(self._reads, one, column), segments, self._store)
            )
        if not self.listing.ended:
            self._known.keep(column, table)
        return table
