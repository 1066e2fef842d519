"""Lists a trial's index, and keeps a view of it up to date while the job runs."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeVar

from tensortap.core.errors import (
    ConfigError,
    FormatError,
    ObjectMissing,
    TrialNotFound,
)
from tensortap.core.format.keys import INDEX, StreamListing, parse_index
from tensortap.core.stores import Store
from tensortap.trials.attempts import group_attempts
from tensortap.trials.cache import CachedReads
from tensortap.trials.timeline import StepRange
from tensortap.trials.view import View

Result = TypeVar("Result")
_REFRESH_SECONDS = 0.2
_MOST_RETRIES = 5


class Index:
    def __init__(self, store: Store, attempt: int, within: StepRange | None) -> None:
        self.store, self.reads, self.within = store, CachedReads(store), within
        self.follows = True
        self.attempts = 0
        self._attempt, self._listed_at = attempt, 0.0
        self._view = self._list(None)
        if started := next(
            (one for one in (*self._view.attempt.workers, *self._view.attempt.hosts) if one.started), None
        ):
            self._view.marker(started.stream.start_key)  # refuses a newer format at once

    def refresh(self) -> None:
        self._view = self._list(self._view)

    def read(self, work: Callable[[View], Result]) -> Result:
        """A live job may merge a segment away between our listing and our read. The next listing has its successor."""
        if self.follows and not self._view.has_ended and time.monotonic() - self._listed_at > _REFRESH_SECONDS:
            self.refresh()
        for _ in range(_MOST_RETRIES):
            try:
                return work(self._view)
            except ObjectMissing:
                before = self.reads.sizes
                self.refresh()
                if before.keys() <= self.reads.sizes.keys():
                    raise
        return work(self._view)

    def _list(self, earlier: View | None) -> View:
        known = {one.stream: one.segments[-1].last for one in parse_index(self.reads.sizes) if one.segments}
        for _ in range(_MOST_RETRIES):
            sizes = self.store.list(INDEX)
            listings = parse_index(sizes)
            # A listing is no snapshot: it can miss a merged segment and also the ones that it replaces.
            if all(_is_unbroken(one, known.get(one.stream, -1)) for one in listings):
                break
        attempts = group_attempts(listings)
        if not attempts:
            raise _no_trial(self.store, bool(sizes))
        if not -len(attempts) <= self._attempt < len(attempts):
            raise ConfigError(f"{self.store.location} has {len(attempts)} attempts, from 0; not {self._attempt}.")
        self.reads.sizes, self.attempts, self._listed_at = sizes, len(attempts), time.monotonic()
        return View(self.store, self.reads, attempts[self._attempt], self.within, earlier)


def _is_unbroken(listing: StreamListing, known_last: int) -> bool:
    covered = sum(key.last - key.first + 1 for key in listing.segments)
    return covered > max([known_last, *(key.last for key in listing.segments)])


def _no_trial(store: Store, has_index: bool) -> Exception:
    if has_index:
        return FormatError(
            f"{store.location} holds an index that this version cannot read. Check the path, or upgrade."
        )
    folders = store.folders()
    below = f" It holds {', '.join(folders[:5])}{', ...' if len(folders) > 5 else ''}; is it one of those?"
    return TrialNotFound(f"There is no trial at {store.location}.{below if folders else ' Check the path.'}")
