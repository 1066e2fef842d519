"""The trials of the jobs that this process has started or attached to. A reader waits for these to begin."""

from __future__ import annotations

from collections.abc import Callable

_jobs: dict[str, Callable[[], bool]] = {}


def expect(trial: str, is_running: Callable[[], bool]) -> None:
    """`trial` is the store's location. `is_running` may ask a service, and does not raise."""
    _jobs[trial] = is_running


def is_expected(trial: str) -> bool:
    return trial in _jobs


def has_ended(trial: str) -> bool:
    """Whether the job that writes this trial is known to have ended."""
    return trial in _jobs and not _jobs[trial]()
