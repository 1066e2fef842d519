"""Groups a trial's streams into attempts. A job that is run again into the same path is a new attempt."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from tensortap.core.format.keys import Stream, StreamListing


@dataclass
class Attempt:
    hosts: list[StreamListing] = field(default_factory=list)
    workers: list[StreamListing] = field(default_factory=list)
    is_rerun: bool = False

    def is_of_launch(self, stream: Stream) -> bool:
        return any(other.stream.token == stream.token for other in (*self.hosts, *self.workers))

    def has_rank_of(self, stream: Stream) -> bool:
        peers = self.hosts if stream.role == "host" else self.workers
        return any((other.stream.rank, other.stream.size) == (stream.rank, stream.size) for other in peers)

    def awaits(self, stream: Stream) -> bool:
        """Ranks that were started one by one, each with a launch of its own, still train together."""
        peers = self.hosts if stream.role == "host" else self.workers
        return any(other.stream.size == stream.size for other in peers) and not self.has_rank_of(stream)


def group_attempts(listings: Iterable[StreamListing]) -> list[Attempt]:
    """Oldest first. Processes that a script starts and that each train alone are further workers of its attempt."""
    attempts: list[Attempt] = []
    for listing in listings:
        stream = listing.stream
        attempt = next((one for one in reversed(attempts) if one.is_of_launch(stream)), None)
        if attempt is None and attempts and attempts[-1].awaits(stream):
            attempt = attempts[-1]
        if attempt is None or (stream.role == "host" and attempt.has_rank_of(stream)):
            attempts.append(attempt := Attempt(is_rerun=bool(attempts)))
        elif stream.size > 1 and attempt.has_rank_of(stream):  # a launcher has restarted its workers
            hosts, attempt.hosts = attempt.hosts, []
            attempts.append(attempt := Attempt(hosts, is_rerun=True))
        (attempt.hosts if stream.role == "host" else attempt.workers).append(listing)
    return attempts
