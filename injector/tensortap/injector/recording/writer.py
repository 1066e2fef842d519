"""The thread that takes I/O off the training loop, and its byte-bounded queue."""

from __future__ import annotations

import threading
import time
from collections import deque
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from tensortap.injector.console import say
from tensortap.injector.recording.output import FULL_TENSORS, STATISTICS, STEPS, Output
from tensortap.injector.recording.readings import Step
from tensortap.injector.recording.shedding import drop_statistics, drop_values

FLUSH_SECONDS = 2.0
#: Each flush of a trial on S3 is a request that costs money. With the upload, a kill still loses at most 5 s.
_SLOWER_FOR_S3 = 2
#: How long training waits for a writer that makes no progress, before it drops values instead.
PATIENCE_SECONDS = 60.0
_DRAIN_SECONDS = 0.5
#: The writer is woken for a share of the queue, not for each step: it works faster with warm caches.
_WAKE_AT_SHARE = 8
_BYTES_PER_READING = 600
#: While the disk stalls, statistics may take this much memory beyond the queue's limit, and losses as much again.
_OVERFLOW_BYTES = 64 << 20
_STALLED = "The disk stalled and the write queue was full."


class Writer:
    """Queues steps for the writer's thread. When the queue is full, training waits, so a slow disk loses nothing.

    The training thread takes no lock here: `close` may be called by a signal handler that interrupted `submit`.
    """

    def __init__(self, output: Output, limit: int) -> None:
        self._output = output
        self._limit = limit
        self._queue: deque[tuple[Step | dict[str, Any] | threading.Event, int]] = deque()
        self._wake: SimpleQueue[None] = SimpleQueue()
        self._submitted = self._written = self._woken_at = 0
        self._stuck_at: int | None = None
        self._flushed_at = -1, False
        self._overflow = 0
        self._dropped = dict.fromkeys((FULL_TENSORS, STATISTICS, STEPS), 0)
        self._ending: tuple[str, str] | None = None
        self._thread = threading.Thread(target=self._run, name="tensortap-writer", daemon=True)
        with suppress(RuntimeError):  # the interpreter is exiting; `close` will do the work
            self._thread.start()

    def submit(self, step: Step) -> None:
        size = _size(step)
        if self._submitted - self._written + size <= self._limit or self._wait_for_room(size):
            self._overflow = 0
        elif self._overflow < 2 * _OVERFLOW_BYTES:
            self._shed(step)
            size = _size(step)
            self._overflow += size
        else:
            self._dropped[STEPS] += 1
            return
        self._submitted += size
        self._queue.append((step, size))
        if self._submitted - self._woken_at >= self._limit // _WAKE_AT_SHARE:
            self._woken_at = self._submitted
            self._wake.put(None)

    def _shed(self, step: Step) -> None:
        self._dropped[FULL_TENSORS] += drop_values(step)
        if self._overflow >= _OVERFLOW_BYTES:
            self._dropped[STATISTICS] += drop_statistics(step)

    def note(self, event: dict[str, Any]) -> None:
        self._queue.append((event, 0))

    def flush(self, upload: bool) -> bool:
        """Waits until all that was submitted is in the folder, or on S3. False if that was nothing new."""
        is_new = self._flushed_at != (self._submitted, upload) or bool(self._queue)
        if is_new and self._thread.is_alive():
            self._flushed_at = self._submitted, upload
            self._queue.append((done := threading.Event(), 0))
            self._wake.put(None)
            written = None
            while written != self._written and not done.is_set():
                written = self._written
                done.wait(PATIENCE_SECONDS)
            if upload:
                self._output.catch_up_upload()
        return is_new

    def close(self, status: str, reason: str) -> None:
        self._ending = status, reason
        self._wake.put(None)
        if self._thread.ident is None:
            self._run()
        written = None
        while self._thread.is_alive() and written != self._written:
            written = self._written
            self._thread.join(PATIENCE_SECONDS)
        if self._thread.is_alive():
            say(f"gave up waiting for the disk; the last steps are missing from {self._output.location}.")
        else:
            self._output.finish_upload()

    def _wait_for_room(self, size: int) -> bool:
        """Returns whether room was made in time. A step larger than the whole queue waits until it is empty."""
        self._wake.put(None)
        written = self._written
        since = time.monotonic()
        while self._written < self._submitted and self._submitted - self._written + size > self._limit:
            if self._written != written:
                written = self._written
                since = time.monotonic()
            elif written == self._stuck_at or time.monotonic() - since > PATIENCE_SECONDS:
                self._stuck_at = written
                return False
            began = time.perf_counter()
            time.sleep(0.001)
            self._output.overhead.waiting += time.perf_counter() - began
        return True

    def _run(self) -> None:
        self._output.open()
        flushed = time.monotonic()
        slower = 1  # so that the first steps show early
        reported = dict.fromkeys(self._dropped, 0)
        while (ending := self._ending) is None or self._queue:
            if self._queue:
                self._write(*self._queue.popleft())
            else:
                with suppress(Empty):
                    until_flush = flushed + slower * FLUSH_SECONDS - time.monotonic()
                    self._wake.get(timeout=until_flush if 0 < until_flush < _DRAIN_SECONDS else _DRAIN_SECONDS)
            if self._dropped != reported:
                self._report_dropped(reported)
            if not self._queue:
                self._output.measure()
            if time.monotonic() - flushed >= slower * FLUSH_SECONDS:
                flushed = time.monotonic()
                slower = _SLOWER_FOR_S3 if self._output.goes_to_s3 else 1
                self._output.measure()
                self._output.flush()
        self._output.close(*ending)

    def _report_dropped(self, reported: dict[str, int]) -> None:
        for what, count in self._dropped.items():
            if count > reported[what]:
                self._output.lose(what, _STALLED, count - reported[what])
                reported[what] = count

    def _write(self, item: Step | dict[str, Any] | threading.Event, size: int) -> None:
        if isinstance(item, dict):
            self._output.note(item)
        elif isinstance(item, threading.Event):
            self._output.flush()
            item.set()
        else:
            # With a backlog, the page cache is worth its cost: it takes in a burst faster than a slow disk does.
            self._output.add(item, cached=2 * (self._submitted - self._written) > self._limit)
        self._written += size


def _size(step: Step) -> int:
    """About the bytes that a step takes while it waits."""
    by_target = step.readings.by_target
    size = _BYTES_PER_READING * (len(by_target) + 1)
    for reading in by_target.values():
        if reading.values is not None:
            size += reading.values.nbytes
    return size
