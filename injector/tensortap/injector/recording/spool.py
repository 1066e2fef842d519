"""Keeps the full tensors that wait on the local disk for their upload within a bound."""

from __future__ import annotations

import os
from collections import deque


class SpoolBudget:
    """The uploader may be in another process. It deletes the oldest files first, and that is all that is seen of it."""

    def __init__(self, limit: int) -> None:
        self._limit, self._used = limit, 0
        self._files: deque[tuple[str, int]] = deque()

    def admit(self, path: str, size: int) -> bool:
        """Whether a file may be written. One that is larger than the whole bound may, when no other is waiting."""
        while self._files and not os.path.exists(self._files[0][0]):
            self._used -= self._files.popleft()[1]
        if self._files and self._used + size > self._limit:
            return False
        self._files.append((path, size))
        self._used += size
        return True
