"""Which commit a folder's code is at."""

from __future__ import annotations

import subprocess
from pathlib import Path
from typing import Any

_TIMEOUT_SECONDS = 3


def git_state(folder: str) -> dict[str, Any]:
    """The `commit`, and whether tracked files differ from it (`dirty`). What git cannot tell in time is left out."""
    path = Path(folder).absolute()
    if not any((parent / ".git").exists() for parent in (path, *path.parents)):
        return {}
    if not (commit := _ask(path, "rev-parse", "--verify", "HEAD")):
        return {}
    changes = _ask(path, "status", "--porcelain", "--untracked-files=no")
    return {"commit": commit} if changes is None else {"commit": commit, "dirty": bool(changes)}


def _ask(folder: Path, *arguments: str) -> str | None:
    """Git's answer. It takes no lock, and starts no file monitor."""
    command = ["git", "--no-optional-locks", "-c", "core.fsmonitor=", "-C", str(folder), *arguments]
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_SECONDS, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace").strip()
