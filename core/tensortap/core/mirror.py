"""Keeps a remote copy of files that change, unlike a trial's objects."""

from __future__ import annotations

import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress

from tensortap.core.errors import StoreError
from tensortap.core.stores import FolderStore, Store

#: The shortest pause between two uploads of growing files.
_LEAST_PAUSE_SECONDS = 10.0
#: A file is sent whole each time that it has grown, so the pause is at least this many times what that took.
_PAUSE_FACTOR = 10


class FolderMirror:
    """Keeps a copy of a folder whose files grow, as TensorBoard's do."""

    def __init__(self, local: FolderStore, remote: Store, folder: str, wanted: Callable[[str], bool]) -> None:
        self._local = local
        self._remote = remote
        self._folder = folder
        self._wanted = wanted
        self._sent: dict[str, int] = {}
        self._due = 0.0

    def sync(self, at_once: bool, progress: Callable[[], None]) -> None:
        """Does nothing during a pause, unless `at_once`. Raises `StoreError`."""
        if (began := time.monotonic()) < self._due and not at_once:
            return
        sizes = {key: size for key, size in self._local.list(self._folder).items() if self._wanted(key)}
        changed = [key for key, size in sizes.items() if size != self._sent.get(key, 0)]
        for key in changed:
            with suppress(FileNotFoundError):
                self._send(key)
                self._sent[key] = sizes[key]
                progress()
        if changed:
            self._due = began + max(_LEAST_PAUSE_SECONDS, _PAUSE_FACTOR * (time.monotonic() - began))

    def forget_lost(self) -> bool:
        """Has the files that the remote has lost sent again. Returns whether there are any."""
        there = self._remote.list(self._folder) if self._sent else {}
        lost = [key for key, size in self._sent.items() if there.get(key, -1) < size]
        for key in lost:
            del self._sent[key]
        return bool(lost)

    def _send(self, key: str) -> None:
        """Uploads a copy of the file, since S3 refuses a file that grows while it is sent."""
        try:
            with tempfile.TemporaryDirectory(prefix="tensortap-") as scratch:
                self._remote.put_file(key, shutil.copyfile(self._local.path(key), f"{scratch}/copy"))
        except (StoreError, FileNotFoundError):
            raise
        except OSError as error:
            raise StoreError(f"Cannot copy {self._local.path(key)}: {error.strerror}. Check it and TMPDIR.") from error
