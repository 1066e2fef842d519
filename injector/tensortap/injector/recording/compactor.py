"""Merges a stream's small segments into large ones as the run grows, so that a series stays a few reads."""

from __future__ import annotations

import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from tensortap.core.errors import TensortapError
from tensortap.core.format.keys import SegmentKey
from tensortap.core.format.segment import merge_segments
from tensortap.core.stores import FolderStore
from tensortap.injector.recording.usage import Overhead

FAN_IN = 8
#: Segments that have this many bytes between them, in all or in their headers, are merged for the last time.
_FINAL_BYTES = 1 << 30
_FINAL_HEAD_BYTES = 64 << 20
#: Bounds the time that a process spends merging as it exits.
_LARGEST_LAST_MERGE = 256 << 20
#: A merge that takes longer at the end is given up, since the end marker and the upload wait for it.
_SECONDS_TO_FINISH = 15.0


class _OutOfTime(Exception):
    pass


class Compactor:
    """Merges each `FAN_IN` neighbouring segments that hold equally many flushes, in a thread of its own."""

    def __init__(self, store: FolderStore, failed: Callable[[Exception], None], overhead: Overhead) -> None:
        self._store = store
        self._failed = failed
        self._overhead = overhead
        self._arrived: deque[SegmentKey | None] = deque()
        self._segments: list[SegmentKey] = []
        self._thread: threading.Thread | None = None
        self._deadline = math.inf

    def add(self, segment: SegmentKey) -> None:
        self._arrived.append(segment)
        if len(self._arrived) >= FAN_IN and not (self._thread and self._thread.is_alive()):
            with suppress(RuntimeError):  # the interpreter is exiting, and `finish` is near
                thread = threading.Thread(target=self._merge_equals, name="tensortap-compactor", daemon=True)
                thread.start()
                self._thread = thread

    def forget(self) -> None:
        """Forgets the segments so far, which have been deleted."""
        self._arrived.append(None)

    def finish(self) -> None:
        """Merges the small segments at the end, so that most finished trials have just one."""
        self._deadline = time.monotonic() + _SECONDS_TO_FINISH
        if self._thread:
            self._thread.join(_SECONDS_TO_FINISH + 1)
            if self._thread.is_alive():  # it is stuck; the segments are readable as they are
                return
        self._merge_equals()
        count = 0
        size = 0
        for segment in reversed(self._segments):
            size += self._size(segment)
            if size > _LARGEST_LAST_MERGE:
                break
            count += 1
        self._merge_last(count)

    def _merge_equals(self) -> None:
        while self._arrived:
            segment = self._arrived.popleft()
            self._segments = [*self._segments, segment] if segment else []
            sizes = map(self._size, self._segments)
            heads = (key.head for key in self._segments)
            if sum(sizes) >= _FINAL_BYTES or sum(heads) >= _FINAL_HEAD_BYTES:
                self._merge_last(len(self._segments))
                self._segments = []
            while len(last := self._segments[-FAN_IN:]) == FAN_IN and len({key.last - key.first for key in last}) == 1:
                self._merge_last(FAN_IN)

    def _merge_last(self, count: int) -> None:
        if count < 2:
            return
        began = time.thread_time()
        try:
            self._check_time()
            self._segments[-count:] = [merge_segments(self._store, self._segments[-count:], self._check_time)]
        except _OutOfTime:
            self._segments = []
        except TensortapError as error:
            self._segments = []  # they stay as they are, and readable
            self._failed(error)
        self._overhead.merging += time.thread_time() - began

    def _check_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise _OutOfTime

    def _size(self, segment: SegmentKey) -> int:
        try:
            return os.path.getsize(self._store.path(str(segment)))
        except OSError:
            return 0
