"""Waits for the trial of a job that has only just been started."""

from __future__ import annotations

import time
from collections.abc import Callable

from tensortap.core import launched
from tensortap.core.errors import TrialNotFound
from tensortap.core.logs import get_logger
from tensortap.core.stores import Store
from tensortap.trials.reader.index import holds_trial

#: SageMaker takes minutes to find an instance and to download an image and the data.
START_SECONDS = 1800.0
_LONGEST_PAUSE_SECONDS = 5.0
_QUIET_SECONDS = 5.0


def wait_until(is_over: Callable[[], bool], timeout: float, what: str) -> bool:
    """Returns False after `timeout` seconds. A wait that lasts says what it is for."""
    began = time.monotonic()
    said = False
    while not is_over():
        waited = time.monotonic() - began
        if waited >= timeout:
            return False
        if waited > _QUIET_SECONDS and not said:
            get_logger().warning("Waiting up to %g s for %s.", timeout, what)
            said = True
        time.sleep(min(0.2 + waited / 30, _LONGEST_PAUSE_SECONDS, timeout - waited))
    return True


def await_trial(store: Store, timeout: float) -> None:
    """Waits until there is a trial, or until its job has ended, if this process has started that job."""
    location = store.location
    if not wait_until(lambda: holds_trial(store) or launched.has_ended(location), timeout, "the job to start"):
        raise TrialNotFound(
            f"There is no trial at {location} after {timeout:g} s. Check the job, or raise the timeout."
        )
    if not holds_trial(store):
        raise TrialNotFound(f"There is no trial at {location}: its job ended without one. See the job's log.")
