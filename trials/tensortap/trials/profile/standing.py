"""Where each worker stands still or has died, and whether standing still has an innocent reason."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass

from tensortap.core.format.events.profile import LastStackEvent, StackSamplesEvent, StallEndEvent, StallEvent
from tensortap.core.stacks import parse_dump, summarize
from tensortap.trials.analysis.stored import events_of, worker_states
from tensortap.trials.profile.places import Place
from tensortap.trials.reader.snapshot import WorkerState
from tensortap.trials.reader.trial import TrialReader

_LONG_WORK = {"compile", "checkpoint", "download", "evaluation", "import"}
_IN_A_STEP = ("data", "forward", "backward", "update", "compute")
_BUSY_CORES = 0.1
_SEVERAL_CORES = 1.3
_MOVING_BYTES_PER_SECOND = 100_000
#: A loop that spins is seen at no more lines than this.
_FEW_PLACES = 3
#: Work that uses no CPU and moves no data for this long is not going to end.
_LONGEST_IDLE_SECONDS = 1800
#: A stall that ends this shortly before its worker fails was ended by the failure.
_LAST_SECONDS = 10
_SIGNALS = {
    "Aborted": "SIGABRT",
    "Segmentation fault": "SIGSEGV",
    "Bus error": "SIGBUS",
    "Illegal instruction": "SIGILL",
}


@dataclass(frozen=True)
class Standing:
    """A worker that is not getting on.

    Attributes:
        stall: How it stands still. None if it died or ended without doing so for long.
        seconds: For how long it has.
        signal: The one that it died of.
        holds_gil: Whether its stacks had to be dumped from outside Python, so that little else is known.
    """

    state: WorkerState
    place: Place
    activities: frozenset[str]
    collective: str
    stall: StallEvent | None = None
    seconds: float = 0.0
    signal: str = ""
    holds_gil: bool = False

    @property
    def is_stalled(self) -> bool:
        return self.stall is not None or self.holds_gil

    @property
    def is_busy(self) -> bool:
        return self.stall is not None and self.stall.cpu > _BUSY_CORES

    @property
    def may_wait_for_peers(self) -> bool:
        """DistributedDataParallel waits at the end of the backward pass, where the script's own hooks do not run."""
        in_backward = (
            "backward" in self.activities and self.place.inside is not None and "autograd" in self.place.inside.path
        )
        return self.state.size > 1 and (bool(self.collective) or in_backward)

    @property
    def is_at_long_work(self) -> bool:
        """Whether it is evaluating, saving, compiling, downloading or computing, or waits for a person."""
        shown = self.activities
        stall = self.stall
        if "person" in shown:
            return True
        if self.may_wait_for_peers:
            return False
        if stall is None:
            return bool(shown & _LONG_WORK) and self.seconds < _LONGEST_IDLE_SECONDS
        is_on_network = "network" in shown.union(*(other["activities"] for other in stall.others))
        if stall.bytes_moved > _MOVING_BYTES_PER_SECOND or (is_on_network and stall.wakes):
            return True
        if self.is_busy:
            is_spinning = stall.places <= _FEW_PLACES and stall.cpu < _SEVERAL_CORES and not self.place.inside
            return bool(shown & _LONG_WORK) or math.isnan(stall.usual) or not (stall.phase in _IN_A_STEP or is_spinning)
        is_blocked = "data" in shown or ("lock" in shown and shown & _LONG_WORK == {"evaluation"})
        return bool(shown & _LONG_WORK) and not is_blocked and self.seconds < _LONGEST_IDLE_SECONDS


class Standings:
    """What the trial shows of its workers now.

    Attributes:
        by_worker: Those that stand still, have died of a signal, or have failed at a known place.
        pauses: The stalls that ended, with the worker going on.
    """

    def __init__(self, trial: TrialReader) -> None:
        self.states = worker_states(trial)
        self.by_worker: dict[str, Standing] = {}
        self.pauses: list[Standing] = []
        self._is_live = trial.status == "running"
        self._least_seconds = trial.metadata.get("options", {}).get("hang_seconds", 0)
        stalls = events_of(trial, StallEvent)
        ends = {(end.worker, end.since): end for end in events_of(trial, StallEndEvent)}
        lasts = {event.worker: event for event in events_of(trial, LastStackEvent)}
        windows = {event.worker: event for event in events_of(trial, StackSamplesEvent)}
        for state in self.states:
            if last := lasts.get(state.name):
                self.by_worker[state.name] = _standing(state, last)
            for stall in {one.since: one for one in stalls if one.worker == state.name}.values():
                self._add_stall(state, stall, ends.get((state.name, stall.since)))
            self._add_dump(state, windows.get(state.name))

    def longest_pause_at(self, standing: Standing) -> float:
        alike = (one for one in self.pauses if (one.state, one.place.frame) == (standing.state, standing.place.frame))
        return max((one.seconds for one in alike), default=0.0)

    def _add_stall(self, state: WorkerState, stall: StallEvent, end: StallEndEvent | None) -> None:
        ending = state.ending or {}
        has_failed = ending.get("status") in ("failed", "stopped")
        if end is None and ending.get("status") != "completed":
            until = ending.get("time") or (time.time() if self._is_live else state.seen)
            self.by_worker[state.name] = _standing(state, stall, max(stall.seconds, until - stall.since))
        elif end and has_failed and end.step == stall.step and ending["time"] - end.since - end.seconds < _LAST_SECONDS:
            self.by_worker[state.name] = _standing(state, stall, end.seconds)
        elif end:
            self.pauses.append(_standing(state, stall, end.seconds))

    def _add_dump(self, state: WorkerState, window: StackSamplesEvent | None) -> None:
        if (dump := parse_dump(state.stacks)) is None:
            return
        main = next(reversed(dump.stacks.values()), [])
        summary = summarize(dump.stacks.get(window.thread, main) if window else main, window.loop if window else ())
        earlier = self.by_worker.get(state.name)
        self.by_worker[state.name] = Standing(
            state,
            Place(summary.frames, summary.inside),
            summary.activities,
            summary.collective,
            stall=earlier.stall if earlier and dump.fatal else None,
            seconds=max(
                self._least_seconds, (time.time() - state.seen) * self._is_live, earlier.seconds if earlier else 0
            ),
            signal=_SIGNALS.get(dump.fatal, dump.fatal),
            holds_gil=not dump.fatal,
        )


def _standing(state: WorkerState, event: StallEvent | LastStackEvent, seconds: float = 0.0) -> Standing:
    holds_gil = isinstance(event, StallEvent) and event.holds_gil
    stall = event if isinstance(event, StallEvent) and not holds_gil else None
    place = Place.of(event.frames, event.inside)
    return Standing(state, place, frozenset(event.activities), event.collective, stall, seconds, holds_gil=holds_gil)
