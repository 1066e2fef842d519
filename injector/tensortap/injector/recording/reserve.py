"""A little disk that is kept back, so that a run which ends on a full one can still say so."""

from __future__ import annotations

import os
import tempfile
from contextlib import suppress

_BYTES = 64 << 10


class Reserve:
    """The file has no name, so nothing is left of it however the process ends."""

    def __init__(self) -> None:
        self._descriptor: int | None = None

    def take(self, folder: str) -> None:
        self.release()
        with suppress(OSError), tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(os.urandom(_BYTES))  # a file system may compress zeros
            self._descriptor = os.dup(file.fileno())

    def release(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with suppress(OSError):
                os.ftruncate(descriptor, 0)  # forked children have it open too
                os.close(descriptor)
