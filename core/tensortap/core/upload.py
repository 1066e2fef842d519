"""Copies a trial from the local spool, where it is always written first, to its place on S3."""

from __future__ import annotations

import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress

from tensortap.core import aws
from tensortap.core.config.values import Options
from tensortap.core.errors import ObjectMissing, StoreError
from tensortap.core.format import keys, markers
from tensortap.core.mirror import FolderMirror
from tensortap.core.stores import FolderStore, Store
from tensortap.core.sync import advice, describe_loss, note_lost_files

_ROUND_SECONDS = 0.5
_MOST_ROUNDS_TO_CATCH_UP = 5
#: How often the end of an upload is repeated for a server that does not keep what it accepts.
_MOST_REPAIRS = 3
#: Uploaded tensor files stay in the spool, so that it can be read too, until there are more than these.
_KEPT_BYTES = 1 << 30
_KEPT_FILES = 2000
#: Each request to S3 costs money, so only one heartbeat in this many is uploaded. A reader waits for nine.
_BEATS_PER_UPLOAD = 4
#: The trial's name in a SageMaker job's output.tar.gz, if it did not reach S3.
RESCUED = "tensortap-spool"


class BackgroundUploader(ABC):
    """Uploads a folder in rounds, from a thread of its own."""

    _what: str

    def __init__(self, spool: FolderStore, remote: Store, warn: Callable[[str], None]) -> None:
        self._spool = spool
        self._remote = remote
        self._warn = warn
        self._error: StoreError | None = None
        self._progressed = time.monotonic()
        self._in_round = threading.Lock()
        self._has_thread = False
        self._warned = False
        self._had_outage = False
        self._repairs = 0
        self._finishing = threading.Event()
        self._abandoned = threading.Event()
        self._done = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._run, name="tensortap-uploader", daemon=True).start()
        self._has_thread = True

    def finish(self, patience: float = 20.0, give_up: Callable[[], bool] = lambda: False) -> bool:
        """Waits for the rest to arrive. Gives up, saying where the data is, after `patience` seconds of no progress."""
        self._progressed = time.monotonic()
        self._finishing.set()
        while not self._done.wait(0.1):
            if not self._has_thread and self._round():  # none can be started while the interpreter exits
                break
            # One large object can take a while; a refusal is known at once.
            hangs = time.monotonic() - self._progressed > (patience if self._error else 15 * patience)
            if hangs or give_up():
                self._abandoned.set()
                cause = self._error or ("The upload hangs." if hangs else "The upload was interrupted.")
                self._warn(f"The {self._what} did not reach {self._remote.location}. {cause} {self._keep_the_rest()}")
                return False
        return True

    def catch_up(self) -> None:
        """Uploads what the spool has now, in the caller's thread. The uploading thread reports any failure."""
        with suppress(StoreError):
            any(self.sync() for _ in range(_MOST_ROUNDS_TO_CATCH_UP))

    def _run(self) -> None:
        while not self._abandoned.is_set():
            pause = self._abandoned if self._finishing.is_set() else self._finishing
            if self._round():
                self._done.set()
                return
            pause.wait(_ROUND_SECONDS)

    def _round(self) -> bool:
        """Returns whether the upload is finished, which takes a listing of the remote that shows all of it."""
        is_last = self._finishing.is_set()
        try:
            if self._repairs >= _MOST_REPAIRS:
                raise StoreError("The server does not keep the objects that it accepts.")
            if not (self.sync() and is_last):
                return False
            with self._in_round:
                if self._forget_lost():
                    self._repairs += 1
                    return False
                self._report_losses()
            return True
        except StoreError as error:
            if not self._warned:
                self._warn(f"{error} Meanwhile the {self._what} is kept in {self._spool.location}.")
            self._warned = True
            self._error = error
            return False

    def sync(self) -> bool:
        """Uploads once. Returns False if a file was merged away meanwhile, so that another round is needed."""
        with self._in_round:
            if self._had_outage:
                self._forget_lost()
            self._had_outage = True  # unless the round gets through
            complete = self._sync()
            self._had_outage = False
            return complete

    @abstractmethod
    def _sync(self) -> bool: ...

    @abstractmethod
    def _forget_lost(self) -> bool:
        """Lists the remote, so that the next round sends again what it has lost. Returns whether that is anything."""

    def _keep_the_rest(self) -> str:
        """Called when the upload is given up. Returns a sentence that says where the rest is."""
        return f"What is missing there is in {self._spool.location}."

    def _report_losses(self) -> None:  # noqa: B027
        """States what the remote has lost and the spool cannot replace."""

    def _progress(self) -> None:
        self._progressed = time.monotonic()
        self._error = None


class FolderUploader(BackgroundUploader):
    """Mirrors a folder of event files that is no part of a trial."""

    _what = "output for TensorBoard"

    def __init__(self, folder: FolderStore, remote: Store, warn: Callable[[str], None]) -> None:
        super().__init__(folder, remote, warn)
        self._mirror = FolderMirror(folder, remote, "", lambda key: True)

    def _sync(self) -> bool:
        self._mirror.sync(self._finishing.is_set(), self._progress)
        return True

    def _forget_lost(self) -> bool:
        return self._mirror.forget_lost()


class Uploader(BackgroundUploader):
    """Mirrors the streams that `owns` accepts.

    Data goes before the segments that point to it, and end markers go last, so the copy is a valid trial at any moment.
    """

    _what = "trial"

    def __init__(
        self,
        spool: FolderStore,
        remote: Store,
        owns: Callable[[keys.Stream], bool],
        warn: Callable[[str], None],
        spool_megabytes: int = Options.spool_megabytes,
    ) -> None:
        super().__init__(spool, remote, warn)
        self._most_kept = min(_KEPT_BYTES, (spool_megabytes << 20) // 4)
        self._owns = owns
        #: The objects that were uploaded and that the spool still has, with their sizes.
        self._index: dict[str, int] = {}
        self._kept: dict[str, int] = {}
        self._kept_bytes = 0
        self._last_heartbeat = time.monotonic()
        self._alive: list[keys.Stream] = []
        self._listings: list[keys.StreamListing] = []
        self._files_there: dict[str, int] = {}
        self._board = FolderMirror(spool, remote, keys.TENSORBOARD, self._is_own_file)

    def rescue(self) -> bool:
        """On SageMaker, copies the spool into the job's output, since the disk is about to go. Says if it did."""
        if not aws.is_on_sagemaker():
            return False
        target = FolderStore(os.path.join(aws.JOB_OUTPUT_FOLDER, RESCUED))
        try:
            sizes = self._spool.list("")
            streams = [str(found.stream) for found in keys.parse_index(sizes) if self._owns(found.stream)]
            there = target.list("")
            for key in sizes:  # the index comes first, should the disk fill up
                if there.get(key) != sizes[key] and any(stream in key for stream in streams):
                    with suppress(ObjectMissing):
                        target.put_file(key, self._spool.path(key))
        except StoreError as error:
            self._warn(f"{error} The copy of the trial there is not whole.")
        return True

    def _keep_the_rest(self) -> str:
        if self.rescue():
            later = advice(RESCUED, self._remote.location)
            return f"What is missing there is in the job's output.tar.gz, in the folder {RESCUED}. {later}"
        return f"{super()._keep_the_rest()} {advice(self._spool.location, self._remote.location)}"

    def _is_own_file(self, key: str) -> bool:
        return any(str(listing.stream) in key for listing in self._listings)

    def _sync(self) -> bool:
        sizes = self._spool.list(keys.INDEX)
        listings = [found for found in keys.parse_index(sizes) if self._owns(found.stream)]
        self._listings = listings
        complete = True
        self._last_heartbeat = time.monotonic()
        recent = time.time() - markers.LOST_AFTER_SECONDS
        self._alive = [found.stream for found in listings if found.ended or found.last_seen > recent]
        seen = {found.stream: found.last_seen for found in keys.parse_index(self._index)}
        for listing in keys.in_copy_order(listings):
            current = [key for key in listing.current_keys() if self._index.get(key) != sizes[key]]
            silence = listing.last_seen - seen.get(listing.stream, listing.stream.started / 1000)
            if silence < _BEATS_PER_UPLOAD * markers.BEAT_SECONDS:
                current = [key for key in current if key != listing.beat]
            if listing.stream.role == "host" and not complete:
                current = [key for key in current if key != listing.stream.end_key]
            try:
                self._copy_tensors(listing.stream)
                for key in current:
                    self._copy(key)
                    self._index[key] = sizes[key]
            except ObjectMissing:
                complete = False
        for listing in keys.parse_index(self._index):
            for key in listing.superseded:
                del self._index[key]
                self._delete(key)
        self._board.sync(self._finishing.is_set(), self._progress)
        return complete

    def _forget_lost(self) -> bool:
        index = self._remote.list(keys.INDEX)
        folders = [listing.stream.tensors_folder for listing in self._listings if listing.stream.role == "worker"]
        files = {key: size for folder in folders for key, size in self._remote.list(folder).items()}
        lost_index = [key for key, size in self._index.items() if index.get(key) != size]
        lost_files = [key for key, size in self._kept.items() if files.get(key) != size]
        for key in lost_index:
            del self._index[key]
        for key in lost_files:
            self._kept_bytes -= self._kept.pop(key)
        self._files_there = files
        return self._board.forget_lost() or bool(lost_index or lost_files)

    def _report_losses(self) -> None:
        if lost := sum(note_lost_files(self._spool, self._remote, one, self._files_there) for one in self._listings):
            self._warn(describe_loss(self._remote, lost))

    def _copy_tensors(self, stream: keys.Stream) -> None:
        for key, size in self._spool.list(stream.tensors_folder).items():
            if key not in self._kept:
                self._copy(key)
                self._kept[key] = size
                self._kept_bytes += size
        while self._kept_bytes > self._most_kept or len(self._kept) > _KEPT_FILES:
            oldest = next(iter(self._kept))
            self._spool.delete(oldest)
            self._kept_bytes -= self._kept.pop(oldest)

    def _copy(self, key: str) -> None:
        self._remote.put_file(key, self._spool.path(key))
        self._progress()

    def _progress(self) -> None:
        super()._progress()
        if self._progressed - self._last_heartbeat >= markers.BEAT_SECONDS:
            self._send_heartbeats()

    def _send_heartbeats(self) -> None:
        """Sends heartbeats during a long round. The streams' own are queued, and the job would look lost."""
        self._last_heartbeat = time.monotonic()
        for stream in self._alive:
            if stream.end_key not in self._index:
                self._remote.put(key := stream.beat_key(), b"")
                self._index[key] = 0

    def _delete(self, key: str) -> None:
        """Readers pass over superseded objects, so credentials that may not delete only make listings slower."""
        with suppress(StoreError):
            self._remote.delete(key)
