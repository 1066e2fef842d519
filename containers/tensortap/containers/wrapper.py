"""Runs one of AWS's launchers for `train`: ModelTrainer's shell script, or the training toolkit.

They pass no signal on, and turn the signal that killed the script into an exit code. This process makes up for both.
"""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

#: A process whose command line holds one of these only starts others.
_LAUNCHERS = (b"/sm_drivers/", b"sagemaker_training", b"sh\0-c\0")


def scripts_below(pid: int) -> list[int]:
    """The processes that the launchers from `pid` down have started. A launcher that has started none counts as one."""
    parents = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            parents[int(folder.name)] = int((folder / "stat").read_bytes().rpartition(b")")[2].split()[1])

    def descend(process: int) -> list[int]:
        children = [child for child, parent in parents.items() if parent == process] if _is_launcher(process) else []
        return [found for child in children for found in descend(child)] or [process]

    return descend(pid)


def _is_launcher(pid: int) -> bool:
    try:
        command = Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:
        return False
    return any(sign in command for sign in _LAUNCHERS)


def main(command: Sequence[str]) -> int:
    try:
        launcher = subprocess.Popen(command)
    except OSError as error:
        print(f"Cannot start {command[0]}: {error.strerror}.", file=sys.stderr)
        return 127

    def pass_on(number: int, frame: object) -> None:
        for pid in scripts_below(launcher.pid):
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, pass_on)
    code = launcher.wait()
    # A launcher exits with minus the signal's number. From 253 up, that is more likely the script's own exit(-1).
    killer = -code if code < 0 else 256 - code if 240 < code < 253 else 0
    if killer:
        with suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(killer, signal.SIG_DFL)
        os.kill(os.getpid(), killer)
    return code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
