"""The trials that this process is writing. A reader in the same process sees all of them that there is so far."""

from __future__ import annotations

import os
from collections.abc import Callable

#: Each takes a trial's location and, if that is its own, writes out what it holds. It says whether that was anything.
writers: set[Callable[[str], bool]] = set()
_versions: dict[str, int] = {}


def catch_up(location: str) -> int:
    """Returns a number that changes whenever this has made a trial grow."""
    for flush in list(writers):
        if flush(location):
            _versions[location] = _versions.get(location, 0) + 1
    return _versions.get(location, 0)


if hasattr(os, "register_at_fork"):  # not on Windows
    os.register_at_fork(after_in_child=writers.clear)
