"""SageMaker's part in a job's checkpoints: to upload them while the job runs."""

from __future__ import annotations

import os
import shutil
import stat
import tempfile
import time
from contextlib import suppress

from tensortap.containers.messages import say
from tensortap.core.errors import StoreError
from tensortap.core.stores import FolderStore, Store
from tensortap.core.upload import BackgroundUploader

#: A file's size and time of change. A checkpoint that is saved again usually keeps its size.
_Version = tuple[int, int]
#: A file counts as whole once it has stayed the same for this long.
_SETTLING_SECONDS = 2.0


class CheckpointUploader(BackgroundUploader):
    """Uploads each file once it has stopped changing. The files that `folder` starts with are on `remote` already.

    A file that this job uploaded and then deleted is deleted there too. The checkpoints of earlier jobs never are.
    """

    _what = "folder of checkpoints"

    def __init__(self, folder: FolderStore, remote: Store) -> None:
        super().__init__(folder, remote, say)
        self._seen = self._versions()
        self._sent = dict(self._seen)
        self._earlier = set(self._seen)
        self._due = 0.0

    def _sync(self) -> bool:
        if time.monotonic() < self._due and not self._finishing.is_set():
            return False
        before = self._seen
        self._seen = self._versions()
        self._due = time.monotonic() + _SETTLING_SECONDS
        for key, version in self._seen.items():
            is_settled = before.get(key) == version or self._finishing.is_set()
            if is_settled and self._sent.get(key) != version:
                self._send(key, version)
        if any(self._sent.get(key) != version for key, version in self._seen.items()):
            return False  # so no checkpoint is deleted before its successor has arrived
        for key in self._sent.keys() - self._seen.keys() - self._earlier:
            del self._sent[key]
            with suppress(StoreError):
                self._remote.delete(key)
        return True

    def _forget_lost(self) -> bool:
        there = self._remote.list("")
        lost = [key for key, (size, _) in self._sent.items() if key in self._seen and there.get(key) != size]
        for key in lost:
            del self._sent[key]
        return bool(lost)

    def _send(self, key: str, version: _Version) -> None:
        """Uploads a copy, so that a file that is being saved again never replaces a whole one."""
        path = self._spool.path(key)
        try:
            with tempfile.TemporaryDirectory(prefix="tensortap-") as scratch, suppress(FileNotFoundError):
                copy = path if self._finishing.is_set() else shutil.copyfile(path, os.path.join(scratch, "copy"))
                if _version_of(path) == version:
                    self._remote.put_file(key, copy)
                    self._sent[key] = version
                    self._progress()
        except StoreError:
            raise
        except OSError as error:
            raise StoreError(f"Cannot copy {path}: {error.strerror}. Check it and TMPDIR.") from error

    def _versions(self) -> dict[str, _Version]:
        versions = {key: _version_of(self._spool.path(key)) for key in self._spool.list("")}
        return {key: version for key, version in versions.items() if version}


def _version_of(path: str) -> _Version | None:
    """None for what is not a file."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return (status.st_size, status.st_mtime_ns) if stat.S_ISREG(status.st_mode) else None
