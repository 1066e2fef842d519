"""A job whose hosts or tasks each run their own `tensortap run`: which one this is, and how the others are doing.

The launcher's variables only say what to expect. Whether hosts share a trial is read from that trial.
"""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from tensortap.containers.contract.hosts import ONE_HOST, Hosts
from tensortap.core.errors import TensortapError
from tensortap.core.format import keys
from tensortap.core.format.markers import LOST_AFTER_SECONDS, read_marker
from tensortap.core.stores import open_store

if TYPE_CHECKING:
    from tensortap.trials.reader.attempts import Attempt

#: The variables with a task's rank and the number of tasks. The launchers that run inside others come first.
_VARIABLES = (
    ("PET_NODE_RANK", "PET_NNODES"),
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
    ("PMI_RANK", "PMI_SIZE"),
    ("NODE_RANK", "NNODES"),
)
#: These give a rank, but not how many there are. The first is that of Kubernetes's indexed jobs.
_RANK_VARIABLES = ("JOB_COMPLETION_INDEX", "NODE_RANK")
#: The same as options of torchrun, accelerate and deepspeed.
_RANK_OPTION = re.compile(r"--(?:node|machine)[-_]rank[= ](\d+)\b")
_COUNT_OPTION = re.compile(r"--(?:nnodes|num[-_]machines|num[-_]nodes)[= ](\d+)(?![\d:])")
_MOST_HOSTS = 100_000
_POLL_SECONDS = 0.5


def find_hosts(command: Sequence[str], variables: Mapping[str, str]) -> Hosts:
    """This process's place among those that the launcher has started. Their names are their ranks."""
    line = " ".join(command)
    ranks = _RANK_OPTION.findall(line)[:1]
    places = [(rank, count) for rank in ranks for count in _COUNT_OPTION.findall(line)[:1]]
    places += [(variables.get(rank, ""), variables.get(count, "")) for rank, count in _VARIABLES]
    for rank, count in places:
        if rank.isdecimal() and count.isdecimal() and int(rank) < int(count) < _MOST_HOSTS and int(count) > 1:
            return Hosts(tuple(map(str, range(int(count)))), str(int(rank)))
    for rank in (variables.get(name, "") for name in _RANK_VARIABLES):
        if rank.isdecimal() and int(rank) < _MOST_HOSTS:
            return Hosts(tuple(map(str, range(int(rank) + 2))), str(int(rank)), is_open_ended=True)
    return ONE_HOST


class OtherHosts:
    """The other hosts of the launch that the stream `own` is part of, as its trial shows them."""

    def __init__(self, trial: str, own: keys.Stream) -> None:
        self._store = open_store(trial)
        self._own = own

    def have_ended(self) -> bool:
        """Whether none of them is still running."""
        return not any(map(_is_running, self._listings()))

    def include_the_first(self) -> bool:
        """Whether the host of rank 0 is running. Before the workers start, it may not be seen as of this launch."""
        running = [one.stream for one in keys.parse_index(self._store.list(keys.INDEX)) if _is_running(one)]
        return any((stream.role, stream.rank, stream.size) == ("host", 0, self._own.size) for stream in running)

    def include_a_failure(self) -> bool:
        ends = [read_marker(self._store, host.stream.end_key) for host in self._listings() if host.ended]
        return any(end.get("status") == "failed" for end in ends)

    def include_the_speaker(self) -> bool:
        """Whether one of them gives the verdict. That falls to the host with the lowest rank, or the lowest worker."""
        if not (launch := self._launch()):
            return False

        def order(host: keys.Stream) -> tuple[int, float, keys.Stream]:
            ranks = [worker.stream.rank for worker in launch.workers if worker.stream.token == host.token]
            return host.rank, min(ranks, default=float("inf")), host

        present = [host.stream for host in launch.hosts if host.stream == self._own or self._has_met(host)]
        return min(present, key=order) != self._own

    def _has_met(self, host: keys.StreamListing) -> bool:
        """A host that was killed, or that ended before this one began, says nothing of this one's workers."""
        if not host.ended:
            return _is_running(host)
        return bool(read_marker(self._store, host.stream.end_key)["time"] * 1000 > self._own.started)

    def _listings(self) -> list[keys.StreamListing]:
        launch = self._launch()
        return [host for host in launch.hosts if host.stream != self._own] if launch else []

    def _launch(self) -> Attempt | None:
        from tensortap.trials.reader.attempts import group_attempts  # this loads NumPy

        attempts = group_attempts(keys.parse_index(self._store.list(keys.INDEX)))
        return next((one for one in attempts if any(host.stream == self._own for host in one.hosts)), None)


def _is_running(listing: keys.StreamListing) -> bool:
    return not listing.ended and time.time() - listing.last_seen < LOST_AFTER_SECONDS


def wait_until(condition: Callable[[], bool], seconds: float, give_up: Callable[[], bool]) -> bool:
    """Waits for something to show in a trial, and returns whether it did. A store that fails is asked again."""
    deadline = time.monotonic() + seconds
    while True:
        with suppress(TensortapError):
            if condition():
                return True
        if time.monotonic() >= deadline or give_up():
            return False
        time.sleep(_POLL_SECONDS)
