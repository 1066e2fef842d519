"""A consistent view of one attempt of a trial in our own format."""

from __future__ import annotations

import copy
import errno
import os
import time
import warnings
from collections import Counter
from contextlib import suppress
from functools import cached_property
from typing import Any

from tensortap.core.errors import FormatError, NewerFormat, ObjectMissing
from tensortap.core.format.events.base import GapEvent, from_stored
from tensortap.core.format.events.metrics import with_setup
from tensortap.core.format.keys import Stream, StreamListing
from tensortap.core.format.markers import END_STATUSES, LOST_AFTER_SECONDS, read_marker
from tensortap.core.format.segment import Column, Listed
from tensortap.core.format.usage import USAGE
from tensortap.core.modes import ModeKeys
from tensortap.core.statistics import Fields
from tensortap.core.stores import Store
from tensortap.trials.gaps import NOTHING, Gap, noted_gaps
from tensortap.trials.reader.attempts import Attempt
from tensortap.trials.reader.cache import CachedReads, in_parallel
from tensortap.trials.reader.collection import SavedCollection
from tensortap.trials.reader.records import Stored, join_shards
from tensortap.trials.reader.snapshot import Snapshot, Wanted, WorkerState
from tensortap.trials.reader.timeline import StepRange, Timeline
from tensortap.trials.reader.worker import Worker

_MOST_STACK_BYTES = 1 << 20


def rules_key(host: Stream) -> str:
    return f"rules/{host}.json"


class View(Snapshot):
    def __init__(
        self, store: Store, reads: CachedReads, attempt: Attempt, within: StepRange | None, earlier: View | None
    ) -> None:
        self.store = store
        self.attempt = attempt
        self._reads = reads
        self._within = within
        self._markers: dict[str, dict[str, Any]] = {}
        known = {worker.listing.stream: worker for worker in earlier.workers} if earlier else {}
        self.workers: list[Worker] = []
        ranks: Counter[int] = Counter()
        for listing in sorted(attempt.workers, key=lambda found: (attempt.rank_of(found.stream), found.stream)):
            rank = attempt.rank_of(listing.stream)
            same = known.get(listing.stream)
            name = f"worker_{rank}.{ranks[rank]}" if ranks[rank] else f"worker_{rank}"
            ranks[rank] += 1
            unchanged = same is not None and same.name == name and same.listing.segments == listing.segments
            self.workers.append(
                same if same and unchanged else Worker(name, listing, store, reads, same, attempt.is_rerun)
            )
            self.workers[-1].listing = listing
        self.worker_names = [worker.name for worker in self.workers]

    def read_marker(self, key: str) -> dict[str, Any] | FormatError:
        """A marker's members, or the error that says how it is damaged."""
        try:
            if key not in self._markers:
                self._markers[key] = read_marker(self._reads, key)
            return self._markers[key]
        except NewerFormat:
            raise
        except FormatError as error:
            return error

    def marker(self, key: str) -> dict[str, Any]:
        """A marker's members. A damaged one has none, and gives a warning."""
        marker = self.read_marker(key)
        if isinstance(marker, FormatError):
            warnings.warn(f"{marker} The trial is read without it.", stacklevel=2)
            return {}
        return marker

    def status(self) -> tuple[str, str]:
        """A supervisor knows how its script ended better than the script does."""
        speakers = self.attempt.supervisors or self.attempt.workers
        if self.is_running:
            return "running", ""
        markers = [self.read_marker(one.stream.end_key) for one in speakers if one.ended]
        endings = [marker for marker in markers if isinstance(marker, dict)]
        for status in ("failed", "stopped"):
            if ending := min((e for e in endings if e.get("status") == status), key=lambda e: e["time"], default=None):
                return status, str(ending.get("reason", ""))
        for one in speakers:
            if one.ended and (problem := self._why_ending_unknown(one)):
                return "lost", f"How it ended is not known. {problem}"
        if self.has_ended and all(ending.get("status") in END_STATUSES for ending in endings):
            return "completed", ""
        silent = time.time() - max(one.last_seen for one in speakers if not one.ended or self.has_ended)
        return "lost", f"It never said that it ended, and has been silent for {silent:.0f} s. It was probably killed."

    @property
    def has_ended(self) -> bool:
        return all(one.ended for one in self.attempt.supervisors or self.attempt.workers)

    @property
    def is_running(self) -> bool:
        return not self.has_ended and any(map(_is_alive, (*self.attempt.supervisors, *self.attempt.workers)))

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
        together = [worker for worker in self.loaded if worker.listing.stream.size > 1 and not worker.listing.ended]
        if len(together) < 2 or mode is ModeKeys.EVAL or not self.is_running:
            return float("inf")
        passed = min(_progress(worker, ModeKeys.TRAIN) for worker in together)
        if mode is ModeKeys.TRAIN:
            return passed
        steps, rows = self.timeline.select(self.timeline.keys, ModeKeys.TRAIN)
        ahead = self.timeline.globals[rows[steps >= passed]]
        return float(ahead.min()) if len(ahead) else float("inf")

    def last_sign_of_life(self) -> float:
        streams = self.attempt.workers or self.attempt.hosts
        endings = [self.read_marker(one.stream.end_key) if one.ended else None for one in streams]
        return max(
            float(ending["time"]) if isinstance(ending, dict) else one.last_seen
            for one, ending in zip(streams, endings, strict=True)
        )

    def metadata(self) -> dict[str, Any]:
        first = [*(worker.listing for worker in self.workers[:1]), *self.attempt.hosts[:1]]
        facts = {key: value for one in first if one.started for key, value in self.marker(one.stream.start_key).items()}
        return with_setup(copy.deepcopy(facts), self.workers[0].contents.events if self.workers else ())

    def gaps(self) -> list[Gap]:
        events = [from_stored(GapEvent, stored) for stored in self.events(GapEvent.type)]
        events = [event for event in events if not (event.what == NOTHING and self.catalogue)]
        faults = [gap for gaps in in_parallel(self._faults, self.loaded, self.store) for gap in gaps]
        gaps = [*noted_gaps(events), *faults, *self._marker_gaps()]
        for worker in self.workers:
            if not (worker.listing.ended or self.is_running):
                reason = "The process was ended before it could write them."
                gaps.append(Gap("The last few seconds", reason, worker=worker.name, lost=True))
        size = max((one.stream.size for one in self.attempt.workers), default=0)
        if not self.is_running and (absent := size - len({one.stream.rank for one in self.attempt.workers})) > 0:
            reason = "They ran no model, or wrote elsewhere: all hosts need one shared folder or s3:// path."
            gaps.append(Gap(f"{absent} of {size} workers", reason))
        if not (self.catalogue or self.is_running or any(gap.what == NOTHING for gap in gaps)):
            causes = [gap.reason for gap in faults] + [event.reason for event in events if event.count]
            gaps.insert(0, Gap(NOTHING, causes[0] if causes else self._why_no_step()))
        return gaps

    def _why_no_step(self) -> str:
        if not self.workers:
            return (
                "No Python process ran a model or an optimizer of a supported framework. To be recorded, it needs "
                "Python 3.10+ and NumPy, and either tensortap or the PYTHONPATH that `tensortap run` sets."
            )
        if all(worker.listing.ended for worker in self.workers):
            return "The process ended without saving a tensor."
        return "The process was ended before it wrote its first step."

    def _faults(self, worker: Worker) -> list[Gap]:
        """What a worker's disk or store failed to keep."""
        listing = worker.listing
        ending = self.read_marker(listing.stream.end_key) if listing.ended else {}
        written = ending.get("flushes", 0) if isinstance(ending, dict) else 0
        reasons = (*worker.damage, *worker.losses(written))
        gaps = [Gap("Some steps", reason, worker=worker.name, lost=True) for reason in reasons]
        if listing.unwritten and listing.unwritten[0] >= listing.flushes:
            gaps.append(Gap("The last steps", _why_unwritten(listing.unwritten[1]), worker=worker.name, lost=True))
        if listing.lost_files:
            what = f"Full tensors of some steps ({listing.lost_files} lost)"
            reason = "The store lost them after they were uploaded."
            gaps.append(Gap(what, reason, worker=worker.name, lost=True))
        return gaps

    def _marker_gaps(self) -> list[Gap]:
        streams = (*self.attempt.hosts, *self.attempt.workers)
        keys = [one.stream.start_key for one in streams if one.started]
        problems = [str(one) for one in in_parallel(self.read_marker, keys, self.store) if isinstance(one, FormatError)]
        for one in streams:
            if not (one.started or one.unwritten or self.is_running):
                problems.append(f"{self.store.location}/{one.stream.start_key} is missing. Restore it from a copy.")
        gaps = [Gap("The run's settings", problem) for problem in problems]
        ended = [one for one in (*self.attempt.supervisors, *self.attempt.workers) if one.ended]
        gaps += [Gap("How the run ended", problem) for problem in map(self._why_ending_unknown, ended) if problem]
        try:
            self._read_rule_results()
        except FormatError as error:
            gaps.append(Gap("The rules' results", str(error)))
        return gaps

    def _why_ending_unknown(self, listing: StreamListing) -> str | None:
        ending = self.read_marker(listing.stream.end_key)
        if not isinstance(ending, FormatError):
            return None
        if listing.unwritten and not self._reads.sizes.get(listing.stream.end_key):
            return _why_unwritten(listing.unwritten[1])
        return str(ending)

    def collections(self) -> dict[str, SavedCollection]:
        started = next((worker.listing.stream for worker in self.workers if worker.listing.started), None)
        configured = self.marker(started.start_key).get("collections", []) if started else []
        members: dict[str, set[str]] = {entry["name"]: set() for entry in configured}
        for name, listed in self.catalogue.items():
            for collection in listed.collections:
                members.setdefault(collection, set()).add(name)
        entries = {entry["name"]: entry for entry in reversed(configured)}
        return {
            name: SavedCollection.described(name, frozenset(names), entries.get(name, {}))
            for name, names in members.items()
        }

    def rule_results(self) -> list[dict[str, Any]]:
        try:
            return self._read_rule_results()
        except FormatError as error:
            warnings.warn(f"{error} The trial is read without it.", stacklevel=2)
            return []

    def _read_rule_results(self) -> list[dict[str, Any]]:
        keys = [rules_key(host.stream) for host in self.attempt.supervisors]
        try:
            return [result for key in keys for result in read_marker(self.store, key).get("rules", ())]
        except ObjectMissing:
            return []

    def usage(self, worker: str, column: Column = USAGE) -> Fields:
        return self.workers[self.worker_names.index(worker)].usage(column)

    def worker_states(self) -> list[WorkerState]:
        return [
            WorkerState(
                worker.name,
                worker.listing.stream.rank,
                worker.listing.stream.size,
                _progress(worker, ModeKeys.TRAIN),
                self._ending(worker.listing),
                worker.listing.last_seen,
                self._stacks(worker.listing),
            )
            for worker in self.loaded
        ]

    def last_output(self) -> str:
        endings = [ending for one in self.attempt.supervisors if (ending := self._ending(one)) and "detail" in ending]
        return str(min(endings, key=lambda ending: ending["time"])["detail"]) if endings else ""

    def _ending(self, listing: StreamListing) -> dict[str, Any] | None:
        ending = self.read_marker(listing.stream.end_key) if listing.ended else None
        return {} if isinstance(ending, FormatError) else ending

    def _stacks(self, listing: StreamListing) -> str:
        key = listing.stream.stacks_key
        with suppress(ObjectMissing):  # the worker has just ended
            if self._reads.sizes.get(key) and not listing.ended:
                return self.store.read(key, 0, _MOST_STACK_BYTES).decode(errors="replace")
        return ""

    def columns(self, name: str) -> list[Column]:
        return list(dict.fromkeys(column for worker in self.loaded for column in worker.columns.get(name, ())))

    def holders(self, name: str) -> list[str]:
        return [worker.name for worker in self.loaded if name in worker.columns]

    def own_records(self, name: str, worker: str, wanted: Wanted) -> list[Stored]:
        return self.workers[self.worker_names.index(worker)].records(name, wanted)

    def records(self, name: str, worker: str, wanted: Wanted) -> list[Stored]:
        """A tensor that is split over workers is the whole tensor, whichever of them is asked."""
        asked = self.workers[self.worker_names.index(worker)]
        found = asked.records(name, lambda column: column.shard is None and wanted(column))
        if any(column.shard for column in asked.columns.get(name, ())):
            peers = [peer for peer in self.loaded if peer.listing.stream.size == asked.listing.stream.size]
            pieces = (peer.records(name, lambda column: bool(column.shard) and wanted(column)) for peer in peers)
            found += join_shards(piece for some in pieces for piece in some)
        return found


def _why_unwritten(cause: str) -> str:
    """`cause` is the name of an error of the system, such as `ENOSPC`."""
    number = getattr(errno, cause, None)
    return f"The folder could not be written: {os.strerror(number) if number else cause}."


def _is_alive(listing: StreamListing) -> bool:
    return not listing.ended and time.time() - listing.last_seen < LOST_AFTER_SECONDS


def _progress(worker: Worker, mode: ModeKeys) -> int:
    progress = worker.contents.progress
    return sum(progress.values()) if mode is ModeKeys.GLOBAL else progress.get(mode.name, 0)
