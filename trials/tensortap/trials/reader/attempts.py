"""Groups a trial's streams into attempts.

A job that is run again into the same path is a new launch. A launch has an attempt for each fresh model that it trains.
Hosts or ranks that were started one by one have a token each, and are one launch if their ranks complement each other.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import pairwise

from tensortap.core.format.keys import Stream, StreamListing


@dataclass
class Attempt:
    """The streams of one attempt.

    Attributes:
        hosts: The supervisors of its launch, which describe the job.
        launch: The number of its launch, from 0.
        is_rerun: Whether it may have started from the checkpoint of an earlier launch.
        is_last: Whether it is the last of its launch so far, and so ends as the job does.
    """

    hosts: list[StreamListing]
    workers: list[StreamListing]
    launch: int
    is_rerun: bool
    is_last: bool

    @property
    def supervisors(self) -> list[StreamListing]:
        """The hosts, where their ending and their rules' results are this attempt's."""
        return self.hosts if self.is_last else []

    def rank_of(self, worker: Stream) -> int:
        """A worker outside any process group, as a task of `srun` may be, has the rank of its host."""
        hosts = [host.stream for host in self.hosts if host.stream.token == worker.token]
        return hosts[0].rank if worker.size == 1 and len(hosts) == 1 else worker.rank


@dataclass
class _Launch:
    hosts: list[StreamListing] = field(default_factory=list)
    workers: list[StreamListing] = field(default_factory=list)

    def has_token_of(self, stream: Stream) -> bool:
        return any(other.stream.token == stream.token for other in (*self.hosts, *self.workers))

    def has_place_of(self, stream: Stream) -> bool:
        """Whether the stream's rank has been seen in the same turn."""
        others = [other.stream for other in (self.hosts if stream.role == "host" else self.workers)]
        return any((other.size, other.rank, other.turn) == (stream.size, stream.rank, stream.turn) for other in others)

    @property
    def in_group(self) -> list[StreamListing]:
        """The workers that are part of a process group."""
        return [worker for worker in self.workers if worker.stream.size > 1]

    def take_in(self, other: _Launch) -> None:
        self.hosts = sorted([*self.hosts, *other.hosts], key=lambda host: host.stream.rank)
        self.workers = sorted([*self.workers, *other.workers], key=lambda worker: worker.stream)


def group_attempts(listings: Iterable[StreamListing]) -> list[Attempt]:
    """Oldest first. Processes that a script starts are further workers of its attempt, unless they are `is_alone`."""
    attempts = []
    for number, launch in enumerate(_group_launches(listings)):
        groups = _group_by_model(launch.workers) or [[]]
        for workers in groups:
            is_rerun = number > 0 and not any(worker.stream.turn for worker in workers)
            attempts.append(Attempt(launch.hosts, workers, number, is_rerun, is_last=workers is groups[-1]))
    return attempts


def _group_by_model(workers: list[StreamListing]) -> list[list[StreamListing]]:
    """Workers of one turn train one model. The turns keep their order, and lone workers fit in by when they began."""
    together = [worker for worker in workers if not worker.stream.is_alone]
    turns = sorted({worker.stream.turn for worker in together})
    by_turn = [[worker for worker in together if worker.stream.turn == turn] for turn in turns]
    alone = [[worker] for worker in workers if worker.stream.is_alone]
    return list(heapq.merge(by_turn, alone, key=lambda group: (group[0].stream.started, group[0].stream.turn)))


def _group_launches(listings: Iterable[StreamListing]) -> list[_Launch]:
    launches = _group_by_token(listings)
    # Workers meet before they train, so their order tells more than that of hosts, which may wait long for each other.
    trained = sorted((one for one in launches if one.in_group), key=lambda one: one.in_group[0].stream)
    launches = _joined(launches, trained, _trained_together)
    return _joined(launches, launches, lambda earlier, later: _complement_each_other(earlier.hosts, later.hosts))


def _trained_together(earlier: _Launch, later: _Launch) -> bool:
    began = earlier.in_group[0].stream.started
    came_too_late = any(host.stream.size != 1 and host.stream.started > began for host in later.hosts)
    return not came_too_late and _complement_each_other(earlier.in_group, later.in_group)


def _joined(
    launches: list[_Launch], candidates: list[_Launch], belong_together: Callable[[_Launch, _Launch], bool]
) -> list[_Launch]:
    """The launches, after each candidate has taken in the one before it where they belong together."""
    places = {id(launch): place for place, launch in enumerate(launches)}
    for earlier, later in pairwise(candidates):
        if belong_together(earlier, later):
            later.take_in(earlier)
            places[id(later)] = max(places[id(later)], places.pop(id(earlier)))
    return sorted((launch for launch in launches if id(launch) in places), key=lambda launch: places[id(launch)])


def _complement_each_other(some: list[StreamListing], others: list[StreamListing]) -> bool:
    """Whether they are different ranks of a group of one size."""
    if {one.stream.size for one in some}.isdisjoint(one.stream.size for one in others):
        return False
    return {one.stream.rank for one in some}.isdisjoint(one.stream.rank for one in others)


def _group_by_token(listings: Iterable[StreamListing]) -> list[_Launch]:
    launches: list[_Launch] = []
    for listing in listings:
        stream = listing.stream
        launch = next((one for one in reversed(launches) if one.has_token_of(stream)), None)
        if launch is None or (stream.role == "host" and launch.has_place_of(stream)):
            launch = _Launch()
            launches.append(launch)
        elif stream.size > 1 and launch.has_place_of(stream):  # a launcher has restarted its workers
            launches.append(_Launch(launch.hosts))
            launch.hosts = []
            launch = launches[-1]
        (launch.hosts if stream.role == "host" else launch.workers).append(listing)
    return launches
