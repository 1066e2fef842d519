"""How a supervisor tells that a worker's sampler no longer gets the GIL. It needs Linux.

The sampler keeps changing its thread's name. That depends on no file system, and marks the thread to send `SIGNAL` to:
on any other, it would cut a system call of the script's short.
"""

from __future__ import annotations

import itertools
import signal
import threading
from contextlib import suppress
from pathlib import Path

from tensortap.core import machine

#: Asks for a dump of the stacks. A process that does not expect it ignores it. Windows has no such signal.
SIGNAL: int = getattr(signal, "SIGURG", 0)
_counts = itertools.cycle(range(1000))


def _name(thread: int | str) -> str:
    """With the thread's id, since the threads that it starts inherit its name. A name has 15 characters at most."""
    return f"tap{thread}."


def give() -> None:
    with suppress(OSError), open("/proc/thread-self/comm", "wb", buffering=0) as file:
        file.write(f"{_name(threading.get_native_id())}{next(_counts)}".encode())


def read(thread: Path) -> str:
    """The latest pulse of the thread with that folder under /proc, or nothing if it gives none."""
    name = machine.read(thread / "comm")
    return name if name.startswith(_name(thread.name)) else ""
