"""Has a worker dump its stacks when its GIL has been held for as long as makes a hang.

faulthandler's own timer cannot do this. It also goes off when a suspended job is resumed, and reading the stacks of
threads that are running can crash the job.
"""

from __future__ import annotations

import os
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tensortap.containers.supervisor.recording import Recording
from tensortap.core import machine, pulse
from tensortap.core.stacks import GIL_IS_HELD

_POLL_SECONDS = 1.0
#: Beside a profiler of the script's, the pulse comes only once a second.
_FEWEST_POLLS = 3


@dataclass
class _Sampler:
    """`polls` counts those in a row at which it was waiting for the GIL."""

    thread: Path
    pulse: str = ""
    wakeups: float = 0.0
    polls: int = 0

    def poll(self) -> None:
        """A thread that waits for the GIL wakes all the time. One that is suspended, or waits for a disk, does not."""
        latest = pulse.read(self.thread)
        wakeups = machine.field(machine.read(self.thread / "status"), "voluntary_ctxt_switches")
        self.polls = self.polls + 1 if latest and latest == self.pulse and wakeups > self.wakeups else 0
        self.pulse = latest
        self.wakeups = wakeups


class GilWatch:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._patience = max(round(recording.options.hang_seconds / _POLL_SECONDS), _FEWEST_POLLS)
        self._ended = threading.Event()
        threading.Thread(target=self._run, name="tensortap-gil", daemon=True).start()

    def close(self) -> None:
        self._ended.set()

    def _run(self) -> None:
        samplers: dict[Path, _Sampler | None] = {}
        while not self._ended.wait(_POLL_SECONDS):
            files = self._recording.stack_files()
            found = _samplers_by_file() if set(files) - set(samplers) else {}
            samplers = {file: samplers.get(file) or found.get(file.name) for file in files}
            for file, sampler in samplers.items():
                if sampler is not None:
                    sampler.poll()
                    if sampler.polls == self._patience:
                        _ask(sampler, file)


def _samplers_by_file() -> dict[str, _Sampler]:
    """The sampler of each process on this host that has one, by the names of the files that the process has open."""
    found = {}
    for process in _numbered(Path("/proc")):
        for thread in filter(pulse.read, _numbered(process / "task")):
            for link in _numbered(process / "fd"):
                with suppress(OSError):
                    found[link.readlink().name] = _Sampler(thread)
    return found


def _numbered(folder: Path) -> list[Path]:
    with suppress(OSError):  # the process has ended, or is someone else's
        return [one for one in folder.iterdir() if one.name.isdecimal()]
    return []


def _ask(sampler: _Sampler, file: Path) -> None:
    """Linux gives a signal to the thread whose id it is sent to."""
    with suppress(OSError):
        with open(os.open(file, os.O_WRONLY | os.O_APPEND), "w") as stacks:
            print(GIL_IS_HELD, file=stacks)
        os.kill(int(sampler.thread.name), pulse.SIGNAL)
