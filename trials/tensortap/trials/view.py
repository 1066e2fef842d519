"""A consistent view of one attempt of a trial."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from typing import Any

from tensortap.core.errors import (
    ConfigError,
    InvalidWorker,
    NoMoreData,
    StepNotYetAvailable,
    StepUnavailable,
    did_you_mean,
)
from tensortap.core.format.keys import StreamListing
from tensortap.core.format.markers import END_STATUSES, LOST_AFTER_SECONDS, read_marker
from tensortap.core.format.segment import Column, Listed
from tensortap.core.modes import ModeKeys
from tensortap.core.stores import Store
from tensortap.trials.attempts import Attempt
from tensortap.trials.cache import CachedReads, in_parallel
from tensortap.trials.records import Records, join_shards
from tensortap.trials.timeline import StepRange, StepState, Timeline
from tensortap.trials.worker import Worker


class _PastTheEnd(NoMoreData, StepUnavailable):
    """smdebug raises the one from a wait and the other from a read, and programs catch either."""


class View:
    def __init__(
        self, store: Store, reads: CachedReads, attempt: Attempt, within: StepRange | None, earlier: View | None
    ) -> None:
        self.store, self.attempt, self._reads, self._within = store, attempt, reads, within
        known = {worker.listing.stream: worker for worker in earlier.workers} if earlier else {}
        self.workers: list[Worker] = []
        ranks: Counter[int] = Counter()
        for listing in sorted(attempt.workers, key=lambda found: (found.stream.rank, found.stream)):
            rank, same = listing.stream.rank, known.get(listing.stream)
            name = f"worker_{rank}.{ranks[rank]}" if ranks[rank] else f"worker_{rank}"
            ranks[rank] += 1
            unchanged = same is not None and same.name == name and same.listing.segments == listing.segments
            self.workers.append(same if same and unchanged else Worker(name, listing, self.store, self._reads, same))
            self.workers[-1].listing = listing

    def marker(self, key: str) -> dict[str, Any]:
        return read_marker(self._reads, key)

    def status(self) -> tuple[str, str]:
        """A supervisor knows how its script ended better than the script does."""
        speakers = self.attempt.hosts or self.attempt.workers
        if self.is_running:
            return "running", ""
        endings = [self.marker(one.stream.end_key) for one in speakers if one.ended]
        for status in ("failed", "stopped"):
            if ending := min((e for e in endings if e.get("status") == status), key=lambda e: e["time"], default=None):
                return status, str(ending.get("reason", ""))
        if self.has_ended and all(ending.get("status") in END_STATUSES for ending in endings):
            return "completed", ""
        silent = time.time() - max(one.last_seen for one in speakers if not one.ended or self.has_ended)
        return "lost", f"It never said that it ended, and has been silent for {silent:.0f} s. It was probably killed."

    @property
    def has_ended(self) -> bool:
        return all(one.ended for one in self.attempt.hosts or self.attempt.workers)

    @property
    def is_running(self) -> bool:
        return not self.has_ended and any(map(_is_alive, (*self.attempt.hosts, *self.attempt.workers)))

    @cached_property
    def loaded(self) -> list[Worker]:
        in_parallel(lambda worker: worker.contents, self.workers, self.store)
        return self.workers

    @cached_property
    def catalogue(self) -> dict[str, Listed]:
        return {name: listed for worker in reversed(self.loaded) for name, listed in worker.contents.tensors.items()}

    @cached_property
    def timeline(self) -> Timeline:
        return Timeline([worker.contents.steps for worker in self.loaded], self._within)

    def events(self, type: str) -> list[dict[str, Any]]:
        found = ((worker, event) for worker in self.loaded for event in worker.contents.events)
        return [{**event, "worker": worker.name} for worker, event in found if event.get("type") == type]

    def step_count(self, mode: ModeKeys) -> int:
        return max((_progress(worker, mode) for worker in self.loaded), default=0)

    def complete_below(self, mode: ModeKeys) -> float:
        """While ranks train together, a step is complete once all of them have passed it."""
        together = [worker for worker in self.loaded if worker.listing.stream.size > 1 and not worker.listing.ended]
        if len(together) < 2 or mode is ModeKeys.EVAL or not self.is_running:
            return float("inf")
        passed = min(_progress(worker, ModeKeys.TRAIN) for worker in together)
        if mode is ModeKeys.TRAIN:
            return passed
        steps, rows = self.timeline.select(self.timeline.keys, ModeKeys.TRAIN)
        ahead = self.timeline.globals[rows[steps >= passed]]
        return float(ahead.min()) if len(ahead) else float("inf")

    def state(self, step: int, mode: ModeKeys) -> StepState:
        if step < self.complete_below(mode):
            if self.timeline.key(step, mode) is not None:
                return StepState.AVAILABLE
            if step < self.step_count(mode) or not self.is_running:
                return StepState.UNAVAILABLE
        return StepState.NOT_YET_AVAILABLE

    def key(self, step: int, mode: ModeKeys) -> int:
        """Raises the reason if the step was not saved."""
        if isinstance(step, bool) or not hasattr(step, "__index__"):
            raise ConfigError(f"A step is a whole number, not {step!r}. See trial.steps().")
        if (key := self.timeline.key(int(step), mode)) is not None:
            return key
        what, count = f"{mode.name} step {step}", self.step_count(mode)
        if step < count:
            saved = self.timeline.select(self.timeline.keys, mode)[0]
            raise StepUnavailable(f"{what} was not saved.{self.hint(saved, step, mode)}", step, mode)
        if self.is_running:
            raise StepNotYetAvailable(f"The job has not reached {what}. See trial.wait_for_steps().", step, mode)
        raise _PastTheEnd(f"The job ended before {what}, after {count} such steps. See trial.steps().", step, mode)

    def hint(self, saved: Any, step: int, mode: ModeKeys) -> str:
        near = sorted(sorted(saved.tolist(), key=lambda other: abs(other - step))[:2])
        hint = f" The nearest saved: {' and '.join(map(str, near))}." if near else ""
        if mode is ModeKeys.GLOBAL and len(self.timeline.modes()) > 1:
            hint += " GLOBAL steps count training and evaluation together; for a TRAIN step, pass mode=modes.TRAIN."
        return hint

    def columns(self, name: str) -> list[Column]:
        return list(dict.fromkeys(column for worker in self.loaded for column in worker.columns.get(name, ())))

    def sources(self, name: str, worker: str | None) -> list[Worker]:
        if worker is None:
            return [one for one in self.loaded if name in one.columns]
        names = [one.name for one in self.workers]
        if worker not in names:
            raise InvalidWorker(f"This run has no worker {worker!r}.{did_you_mean(str(worker), names)} It has {names}.")
        return [self.workers[names.index(worker)]]

    def records(self, name: str, worker: Worker, wanted: Callable[[Column], bool]) -> list[Records]:
        """A tensor that is split over workers is the whole tensor, whichever of them is asked."""
        found = worker.records(name, lambda column: column.shard is None and wanted(column))
        if any(column.shard for column in worker.columns.get(name, ())):
            peers = [peer for peer in self.loaded if peer.listing.stream.size == worker.listing.stream.size]
            pieces = (peer.records(name, lambda column: bool(column.shard) and wanted(column)) for peer in peers)
            found += join_shards(piece for some in pieces for piece in some)
        return found


def _is_alive(listing: StreamListing) -> bool:
    return not listing.ended and time.time() - listing.last_seen < LOST_AFTER_SECONDS


def _progress(worker: Worker, mode: ModeKeys) -> int:
    progress = worker.contents.progress
    return sum(progress.values()) if mode is ModeKeys.GLOBAL else progress.get(mode.name, 0)
