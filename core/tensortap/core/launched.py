"""The jobs that this process has started or attached to: the trials that a reader waits for, and their credentials."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

_jobs: dict[str, Callable[[], bool]] = {}
_sessions: dict[str, Any] = {}


def expect(trial: str, is_running: Callable[[], bool]) -> None:
    """`trial` is the store's location. `is_running` may ask a service, and does not raise."""
    _jobs[trial] = is_running


def is_expected(trial: str) -> bool:
    return trial in _jobs


def has_ended(trial: str) -> bool:
    """Whether the job that writes this trial is known to have ended."""
    return trial in _jobs and not _jobs[trial]()


def use_session(path: str, boto_session: Any) -> None:
    """Has an s3:// path, and all below it, reached with this boto3 session."""
    _sessions[f"{path.rstrip('/')}/"] = boto_session


def session_for(path: str) -> Any:
    """The boto3 session for an s3:// path, or None for the default one."""
    above = [folder for folder in list(_sessions) if f"{path}/".startswith(folder)]
    return _sessions[max(above, key=len)] if above else None
