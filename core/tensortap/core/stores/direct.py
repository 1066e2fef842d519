"""Writing large files past the page cache.

Filling the cache with pages that nobody will read soon costs more CPU time than all else that saving a tensor involves,
and it evicts the training data. A direct write costs one copy into an aligned buffer, and then only waiting.
"""

from __future__ import annotations

import errno
import os
from collections.abc import Iterable
from functools import cached_property
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from tensortap.core.stores.folder import write_all

_BLOCK, _BUFFER_BYTES = 4096, 2 << 20
#: Smaller files are not worth a wait for the disk.
_LEAST_BYTES = 256 << 10


class Staging:
    """One writer's aligned buffer. Where the system or the file system has no direct writes, it writes as usual."""

    def __init__(self) -> None:
        self._supported = hasattr(os, "O_DIRECT")

    @cached_property
    def _buffer(self) -> NDArray[np.uint8]:
        memory = np.empty(_BUFFER_BYTES + _BLOCK, np.uint8)
        return memory[-memory.ctypes.data % _BLOCK :][:_BUFFER_BYTES]

    def write(self, file: BinaryIO, pieces: Iterable[NDArray[Any]], size: int) -> None:
        """`pieces` are flat arrays of bytes, `size` in all."""
        if size < _LEAST_BYTES or not self._set_direct(file, True):
            for piece in pieces:
                write_all(file, piece.data)
            return
        buffer, filled = self._buffer, 0
        for piece in pieces:
            while len(piece):
                count = min(len(piece), _BUFFER_BYTES - filled)
                buffer[filled : filled + count], piece = piece[:count], piece[count:]
                if (filled := filled + count) == _BUFFER_BYTES:
                    self._write_blocks(file, buffer)
                    filled = 0
        self._write_blocks(file, buffer[: filled - filled % _BLOCK])
        self._set_direct(file, False)
        write_all(file, buffer[filled - filled % _BLOCK : filled].data)

    def _write_blocks(self, file: BinaryIO, blocks: NDArray[np.uint8]) -> None:
        start = file.tell()
        try:
            write_all(file, blocks.data)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            self._set_direct(file, False)
            self._supported = False
            file.seek(start)
            write_all(file, blocks.data)

    def _set_direct(self, file: BinaryIO, direct: bool) -> bool:
        if self._supported:
            import fcntl  # not on every system

            try:
                fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT if direct else 0)
            except OSError:
                self._supported = False
        return self._supported
