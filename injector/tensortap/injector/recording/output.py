"""Turns steps into the objects of one worker's stream. A failure to write is counted and stated, never raised."""

from __future__ import annotations

import os
import shutil
import tempfile
from array import array
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from tensortap.core.config.values import Options
from tensortap.core.errors import StoreError
from tensortap.core.format.keys import TENSORBOARD, Stream
from tensortap.core.format.markers import Markers
from tensortap.core.format.segment import STEP_FIELDS, Column, Contents, write_segment
from tensortap.core.format.tensors import write_tensors
from tensortap.core.modes import ModeKeys
from tensortap.core.stores import FolderStore, is_s3, open_store
from tensortap.core.stores.direct import Staging
from tensortap.core.upload import Uploader
from tensortap.injector.console import say
from tensortap.injector.recording.compactor import Compactor
from tensortap.injector.recording.readings import Step, numbers_of
from tensortap.injector.recording.reserve import Reserve, leaves_room
from tensortap.injector.recording.selection import Target
from tensortap.injector.recording.shedding import is_kept_longest, record_without_file
from tensortap.injector.recording.spool import SpoolBudget
from tensortap.injector.recording.usage import Overhead, Row, UsageMeter

if TYPE_CHECKING:
    from tensortap.injector.recording.board_feed import BoardFeed

#: Records are flushed early at this size, and dropped at twice that if they cannot be written.
_BUFFER_BYTES = 8 << 20
#: What can be lost, in the order in which it is given up.
FULL_TENSORS = "Full tensors of some steps"
STATISTICS = "Statistics of some steps"
STEPS = "Steps"
_DISK_IS_FULL = "No space left on the disk but what is kept for losses and statistics."
_SPOOL_IS_FULL = "The upload to S3 had fallen behind by spool_megabytes."


@dataclass(frozen=True)
class Destination:
    """Where a trial goes. With a `remote`, files wait for their upload in `folder`, or in a temporary one."""

    folder: str | None
    token: str
    remote: str | None = None
    #: Where a supervisor says that the trial ends up.
    shown: str = ""
    #: The attempts that this process has ended before.
    turn: int = 0

    @property
    def location(self) -> str:
        return str(self.remote or self.folder)


class Output:
    """Writes one worker's stream. It runs in the writer's thread, but for its creation and the waits for the upload."""

    def __init__(
        self,
        destination: Destination,
        stream: Stream,
        facts: Mapping[str, Any],
        options: Options,
        overhead: Overhead,
        rows: deque[Row],
    ) -> None:
        spool_megabytes = options.spool_megabytes
        stream = replace(stream, turn=destination.turn)
        self._destination = destination
        self._stream = stream
        self._facts = facts
        self._store = FolderStore(destination.folder or tempfile.mkdtemp(prefix="tensortap-"))
        self.location = self._store.location
        self._markers = Markers(self._store, stream)
        self.overhead = overhead
        self._rows = rows
        self._usage = UsageMeter(overhead, rows, options.monitor_milliseconds / 1000)
        #: Where the worker's stacks are dumped, and what the paths of the framework's own profile begin with.
        self.stacks_path = self._store.path(stream.stacks_key)
        self.profile_path = self._store.path(f"{TENSORBOARD}/profile/{stream}")
        self._compactor = Compactor(self._store, lambda error: self._warn(str(error)), overhead)
        self._staging = Staging()
        self._reserve = Reserve()
        self.goes_to_s3 = bool(destination.remote) or is_s3(destination.shown)
        self._spool = SpoolBudget(spool_megabytes << 20) if self.goes_to_s3 else None
        self._uploader: Uploader | None = None
        self._board: BoardFeed | None = None
        self._started = self._warned = False
        self._flush_failed = False
        self._cause = ""
        self._files = self._flushes = self._buffered = 0
        self._steps = array("d")
        self._columns: defaultdict[Target, array[float]] = defaultdict(lambda: array("d"))
        self._events: list[dict[str, Any]] = []
        self._progress: dict[str, int] = {}
        self._flushed_progress: dict[str, int] = {}
        self._lost: Counter[tuple[str, str]] = Counter()
        if destination.remote:
            with self._surviving("The upload"):
                remote = open_store(destination.remote, retries=False)
                self._uploader = Uploader(self._store, remote, stream.__eq__, say, spool_megabytes)
                with suppress(RuntimeError):  # the interpreter is exiting; `finish_upload` copes
                    self._uploader.start()

    def feed_tensorboard(self, place: str | None) -> None:
        """Writes TensorBoard's files too, by default into the trial. Call it before `open`."""
        from tensortap.injector.recording.board_feed import BoardFeed  # not for the runs that do without

        self._board = BoardFeed(place or self._store.path(TENSORBOARD), self._stream, self.lose)

    def open(self) -> None:
        self._usage.start()
        self.measure()
        with self._surviving(None):
            self._keep_started()

    def measure(self, is_last: bool = False) -> None:
        """Samples the process's usage. It is stored with the next segment; only the last gets one of its own."""
        mode = ModeKeys.GLOBAL if "GLOBAL" in self._progress and "TRAIN" not in self._progress else ModeKeys.TRAIN
        self._usage.sample(mode, self._progress.get(mode.name, 0), is_last)

    def note(self, event: dict[str, Any]) -> None:
        self._events.append(event)

    def lose(self, what: str, reason: str, count: int = 1) -> None:
        self._lost[what, reason] += count

    def add(self, step: Step, cached: bool) -> None:
        mode = step.mode.value
        number = step.number
        by_target = step.readings.by_target
        if step.global_number is not None:
            self._progress[step.mode.name] = max(number + 1, self._progress.get(step.mode.name, 0))
        if not by_target:
            return
        with self._surviving(STEPS):
            if step.transfer:
                step.transfer.wait()
            locations = self._write_values(step, cached)
            for target, reading in by_target.items():
                if reading.values is None or target in locations:
                    fields: Sequence[float] = (*numbers_of(reading.fields), *locations.get(target, ()))
                elif rest := record_without_file(target, reading):
                    target, fields = rest
                else:
                    continue
                record = [mode, number, *reading.shape, *fields]
                self._columns[target].fromlist(record)
                self._buffered += 8 * len(record)
            if step.global_number is not None:
                self._steps.fromlist([mode, number, step.global_number, step.time, bool(numbers_of(step.skipped)[0])])
        if self._buffered >= (2 * _BUFFER_BYTES if self._flush_failed else _BUFFER_BYTES):
            self.flush()

    def _write_values(self, step: Step, cached: bool) -> dict[Target, tuple[int, ...]]:
        """The location of each full tensor. Empty if they could not be written."""
        full = {
            target: reading.values for target, reading in step.readings.by_target.items() if reading.values is not None
        }
        if not full:
            return {}
        file = self._files + 1
        key = self._stream.tensors_key(step.mode, step.number, file)
        named = {target.column.name: values for target, values in full.items()}
        if refusal := self._why_no_room(key, sum(one.nbytes for one in named.values())):
            self.lose(FULL_TENSORS, refusal)
            self._warn(f"full tensors are being left out. {refusal}")
            return {}
        with self._surviving(FULL_TENSORS):
            written = write_tensors(self._store, key, file, named, None if cached else self._staging)
            self._files = file
            places = dict(zip(named, written, strict=True))
            return {target: places[target.column.name] for target in full}
        return {}

    def _why_no_room(self, key: str, size: int) -> str | None:
        if not leaves_room(self.location, size):
            return _DISK_IS_FULL
        if self._spool and not self._spool.admit(self._store.path(key), size):
            return _SPOOL_IS_FULL
        return None

    def flush(self, is_last: bool = False) -> None:
        with self._surviving(None):
            self._write_news(is_last)
        with self._surviving(None):
            self._markers.beat()
        if self._buffered >= 2 * _BUFFER_BYTES:
            self._drop_statistics()
            if self._buffered >= _BUFFER_BYTES:
                self._drop_records()

    def _write_news(self, is_last: bool) -> None:
        try:
            self._keep_started()
            is_new = self._columns or self._events or self._lost or self._progress != self._flushed_progress
            if is_new or (is_last and self._progress):
                self._write_segment()
            self._flush_failed = False
        except StoreError as error:
            self._flush_failed = True
            self._markers.note_unwritten(self._flushes, error)
            raise

    def _drop_statistics(self) -> None:
        """Gives up the records that could not be written, except those of losses and single numbers."""
        others = [target for target in self._columns if not is_kept_longest(target)]
        steps: set[tuple[float, float]] = set()
        for target in others:
            records = self._columns.pop(target)
            width = target.column.width
            steps.update(zip(records[::width], records[1::width], strict=True))
        self._buffered = 8 * (len(self._steps) + sum(map(len, self._columns.values())))
        if steps:
            self.lose(STATISTICS, f"The folder could not be written: {self._cause}.", len(steps))

    def _drop_records(self) -> None:
        if count := len(self._steps) // len(STEP_FIELDS):
            self.lose(STEPS, f"The folder could not be written: {self._cause}.", count)
        self._clear_records()

    def close(self, status: str, reason: str) -> None:
        """Ends the stream. On a full disk, the reserved space takes what fits of the last flush, and the end marker."""
        self.measure(is_last=True)
        self._reserve.shrink()
        self.flush(is_last=True)
        for drop in (self._drop_statistics, self._drop_records):
            if self._columns:
                drop()
                self.flush()
        if self._lost:
            self.flush()
        with self._surviving(None):
            self._compactor.finish()
        self._reserve.release()
        with self._surviving(None):
            self._markers.end(status, reason, flushes=self._flushes, files=self._files)

    def catch_up_upload(self) -> None:
        if self._uploader:
            self._uploader.catch_up()

    def finish_upload(self) -> None:
        if self._board:
            self._board.finish()
        if self._uploader and self._uploader.finish() and not self._destination.folder:
            shutil.rmtree(self.location, ignore_errors=True)

    def _write_segment(self) -> None:
        step = self._progress.get("TRAIN", 0)
        losses = [
            {"type": "gap", "step": step, "what": what, "reason": reason, "count": count}
            for (what, reason), count in self._lost.items()
        ]
        contents = Contents(
            np.array(self._steps).reshape(-1, len(STEP_FIELDS)),
            {target.column.name: target.slot.listed for target in self._columns},
            self._events + losses,
            dict(self._progress),
        )
        columns: dict[Column, bytes] = {}
        for target, records in self._columns.items():  # a tensor that lost its values may share another's column
            columns[target.column] = columns.get(target.column, b"") + records.tobytes()
        rows = [self._rows[index] for index in range(len(self._rows))]  # other threads go on adding
        for column in dict.fromkeys(column for column, _ in rows):
            columns[column] = np.array([row for own, row in rows if own is column], np.float64).tobytes()
        self._compactor.add(write_segment(self._store, self._stream, self._flushes, contents, columns))
        for _ in rows:
            self._rows.popleft()
        self._flushes += 1
        self._events = []
        self._lost = Counter()
        self._flushed_progress = contents.progress
        if self._board:
            self._board.add(contents.steps, self._columns)
        self._clear_records()

    def _clear_records(self) -> None:
        self._steps = array("d")
        self._buffered = 0
        self._columns.clear()

    def _keep_started(self) -> None:
        if self._started:
            if os.path.exists(self._store.path(self._stream.start_key)):
                return
            self._started = False
            self._compactor.forget()
            self.lose("Earlier steps", "The trial's folder was removed while the job ran.")
            self._warn(f"{self.location} was removed, with the steps saved so far; later ones are saved there again.")
        self._markers.start(self._facts)
        self._started = True
        self._reserve.take(self.location)

    @contextmanager
    def _surviving(self, lost: str | None) -> Iterator[None]:
        """Turns a failure into a warning. `lost` names what is gone then, or is None if a flush will try again."""
        try:
            yield
        except Exception as error:
            self._cause = getattr(error.__cause__, "strerror", None) or repr(error)
            if lost:
                self.lose(lost, f"Writing failed: {self._cause}.")
            self._warn(str(error) if isinstance(error, OSError) else f"cannot write the trial: {error!r}.")

    def _warn(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            say(f"{message} Training goes on.")
