"""What a trial held when it was last listed, whichever format it is in."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tensortap.core.errors import (
    ConfigError,
    InvalidWorker,
    NoMoreData,
    StepNotYetAvailable,
    StepUnavailable,
    did_you_mean,
)
from tensortap.core.format.segment import Column, Listed
from tensortap.core.format.usage import USAGE
from tensortap.core.modes import ModeKeys
from tensortap.core.statistics import Fields, Floats
from tensortap.core.stores import Store
from tensortap.trials.gaps import Gap
from tensortap.trials.reader.collection import SavedCollection
from tensortap.trials.reader.records import Records
from tensortap.trials.reader.timeline import StepState, Timeline

Wanted = Callable[[Column], bool]


class _PastTheEnd(NoMoreData, StepUnavailable):
    """smdebug raises the one from a wait and the other from a read, and programs catch either."""


class WorkerState(NamedTuple):
    """A worker's process.

    Attributes:
        ending: Its end marker. None if it has written none.
        seen: When it last gave a sign of life.
        stacks: What faulthandler has dumped.
    """

    name: str
    rank: int
    size: int
    steps: int
    ending: Mapping[str, Any] | None
    seen: float
    stacks: str


class Snapshot(ABC):
    store: Store
    worker_names: list[str]

    @property
    @abstractmethod
    def catalogue(self) -> Mapping[str, Listed]: ...

    @property
    @abstractmethod
    def timeline(self) -> Timeline: ...

    @property
    @abstractmethod
    def has_ended(self) -> bool: ...

    @property
    @abstractmethod
    def is_running(self) -> bool: ...

    @abstractmethod
    def status(self) -> tuple[str, str]:
        """The status and its reason."""

    @abstractmethod
    def last_sign_of_life(self) -> float: ...

    @abstractmethod
    def metadata(self) -> dict[str, Any]: ...

    @abstractmethod
    def gaps(self) -> list[Gap]: ...

    @abstractmethod
    def collections(self) -> dict[str, SavedCollection]: ...

    @abstractmethod
    def step_count(self, mode: ModeKeys) -> int: ...

    @abstractmethod
    def complete_below(self, mode: ModeKeys) -> float:
        """While ranks train together, a step is complete once all of them have passed it."""

    @abstractmethod
    def columns(self, name: str) -> list[Column]: ...

    @abstractmethod
    def holders(self, name: str) -> list[str]:
        """The workers that saved a tensor."""

    @abstractmethod
    def own_records(self, name: str, worker: str, wanted: Wanted) -> Sequence[Records]:
        """What that worker saved, which may be a piece of the tensor."""

    def records(self, name: str, worker: str, wanted: Wanted) -> Sequence[Records]:
        """The records of the whole tensor, even if it is split over workers."""
        return self.own_records(name, worker, wanted)

    def events(self, type: str) -> list[dict[str, Any]]:
        return []

    def rule_results(self) -> list[dict[str, Any]]:
        return []

    def worker_states(self) -> list[WorkerState]:
        return []

    def last_output(self) -> str:
        return ""

    def usage(self, worker: str, column: Column = USAGE) -> Fields:
        """What a worker's process used, as docs/format.md lists it. Empty if that was not recorded."""
        return {}

    def times(self) -> Floats:
        """When each step of the timeline was saved."""
        times: Floats = self.timeline.times
        return times

    def refuse_if_damaged(self, step: int, mode: ModeKeys) -> None:  # noqa: B027
        """Raises the reason if something is missing at a step because an object is known to be damaged."""

    def sources(self, name: str, worker: str | None) -> list[str]:
        if worker is None:
            return self.holders(name)
        if worker not in (names := self.worker_names):
            hint = did_you_mean(str(worker), names)
            raise InvalidWorker(f"This run has no worker {worker!r}.{hint} It has {names}.", worker=worker)
        return [worker]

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
        self.refuse_if_damaged(step, mode)
        what = f"{mode.name} step {step}"
        count = self.step_count(mode)
        saved = self.timeline.select(self.timeline.keys, mode)[0]
        if step < count:
            raise StepUnavailable(f"{what} was not saved.{self.hint(saved, step, mode)}", step, mode)
        if self.is_running:
            raise StepNotYetAvailable(f"The job has not reached {what}. See trial.wait_for_steps().", step, mode)
        message = f"The job ended before {what}, after {count} such steps. See trial.steps()."
        raise _PastTheEnd(message, step, mode, int(saved.max(initial=-1)))

    def hint(self, saved: Any, step: int, mode: ModeKeys) -> str:
        """`saved` is a sorted array."""
        at = int(saved.searchsorted(step))
        near = sorted(sorted(saved[max(at - 2, 0) : at + 2].tolist(), key=lambda other: abs(other - step))[:2])
        hint = f" The nearest saved: {' and '.join(map(str, near))}." if near else ""
        if mode is ModeKeys.GLOBAL and len(self.timeline.modes()) > 1:
            hint += " GLOBAL steps count training and evaluation together; for a TRAIN step, pass mode=modes.TRAIN."
        return hint
