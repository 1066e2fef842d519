"""The trials of the jobs that this process has started or attached to. A reader waits for these to begin."""

from __future__ import annotations

from collections.abc import Callable

_jobs: dict[str, Callable[[], bool]] = {}


def expect(trial: str, is_running: Callable[[], bool]) -> None:
    """`trial` is the store's location. `is_running` may ask a service, and does not raise."""
    _jobs[trial] = is_running


def is_expected(trial: str) -> bool:
    return trial in _jobs


def may_begin(trial: str) -> bool:
    """Whether a job that would write this trial is still running."""
    return trial in _jobs and _jobs[trial]()
