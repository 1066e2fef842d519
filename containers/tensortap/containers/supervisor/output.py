"""Passes a command's output on unchanged, and keeps its end, which explains a failure.

The command finds a terminal where we have one. If our stdout and stderr are one file, so are its, to keep the order.
"""

from __future__ import annotations

import os
import select
import subprocess
import threading
from collections.abc import Callable
from contextlib import suppress

#: Room for the tracebacks of a host's many workers, of which the first matters.
_TAIL_BYTES = 512 << 10
_CHUNK_BYTES = 1 << 16
_POLL_SECONDS = 0.1
#: More than a pipe or a terminal holds. What comes beyond that after the command's end is another process's.
_CHUNKS_AFTER_THE_END = 64


class Tee:
    """Copies to our file descriptor `target` what is written to `entry`.

    With `is_lossy`, the command goes on when the target is closed. Otherwise it gets a broken pipe, as without us.
    """

    def __init__(self, target: int, is_lossy: bool) -> None:
        self._target = target
        self._is_lossy = is_lossy
        self._is_terminal = os.isatty(target)
        self._exit, self.entry = _open_terminal(target) if self._is_terminal else os.pipe()
        self._tail = bytearray()
        self._ending = threading.Event()
        self._thread = threading.Thread(target=self._copy, daemon=True)

    def start(self) -> None:
        """Call it once the command has its own copy of `entry`."""
        os.close(self.entry)
        self._thread.start()

    def finish(self, give_up: Callable[[], bool]) -> str:
        """Waits until all that the command wrote has been passed on, and returns the end of it."""
        self._ending.set()
        self._thread.join(_POLL_SECONDS)
        while self._thread.is_alive() and not give_up():
            self._thread.join(_POLL_SECONDS)
        return bytes(self._tail).decode(errors="replace")

    def _copy(self) -> None:
        chunks_left = _CHUNKS_AFTER_THE_END
        with suppress(OSError), open(self._exit, "rb", buffering=0) as source:  # a terminal ends with an error
            while chunks_left:
                is_ending = self._ending.is_set()
                if self._is_terminal:
                    _copy_size(self._target, self._exit)
                if select.select([source], [], [], 0 if is_ending else _POLL_SECONDS)[0]:
                    if not (chunk := source.read(_CHUNK_BYTES)):
                        return
                    self._pass_on(chunk)
                    chunks_left -= is_ending
                elif is_ending:
                    break
            # A process that the command has left in the background goes on writing, also after we have gone.
            leftover = "(cat <&3 2>/dev/null &) 3<&0"
            subprocess.run(["/bin/sh", "-c", leftover], stdin=source, stdout=self._target, stderr=subprocess.DEVNULL)

    def _pass_on(self, chunk: bytes) -> None:
        self._tail += chunk
        del self._tail[:-_TAIL_BYTES]
        with suppress(*[OSError] * self._is_lossy):
            while chunk:
                select.select([], [self._target], [])  # another program may have made it non-blocking
                with suppress(BlockingIOError):
                    chunk = chunk[os.write(self._target, chunk) :]


def open_tees(is_lossy: bool) -> tuple[Tee | None, Tee | None]:
    """For stdout and for stderr: the same one if they are one file, and None for one that is closed."""
    files = []
    for descriptor in (1, 2):
        try:
            files.append(os.fstat(descriptor))
        except OSError:
            return None, None
    out = Tee(1, is_lossy)
    return out, out if os.path.samestat(*files) else Tee(2, is_lossy)


def _open_terminal(like: int) -> tuple[int, int]:
    import termios  # not on Windows, where this is never run

    master, slave = os.openpty()
    modes = termios.tcgetattr(slave)
    modes[1] &= ~termios.OPOST  # the real terminal turns a newline into two characters
    termios.tcsetattr(slave, termios.TCSANOW, modes)
    _copy_size(like, master)
    return master, slave


def _copy_size(source: int, target: int) -> None:
    import fcntl
    import termios

    with suppress(OSError):
        fcntl.ioctl(target, termios.TIOCSWINSZ, fcntl.ioctl(source, termios.TIOCGWINSZ, bytes(8)))
