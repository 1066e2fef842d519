"""Where each kind of report goes when it arrives. Graphs call these from their own threads, and they never raise."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import numpy as np

from tensortap.core.modes import ModeKeys
from tensortap.injector.host.clock import BusyClock
from tensortap.injector.host.inference import Inference
from tensortap.injector.host.models import Models, Parameter
from tensortap.injector.host.passes import Pass
from tensortap.injector.host.reading import Parts
from tensortap.injector.host.reports import Arrival, Receiver
from tensortap.injector.host.rounds import Lane
from tensortap.injector.host.training import Training
from tensortap.injector.recording.recorder import Recorder

Result = TypeVar("Result")


class Receivers:
    def __init__(self, recorder: Recorder, models: Models) -> None:
        self._recorder, self._lock = recorder, threading.RLock()
        self._clock = BusyClock()
        recorder.budget_by(self._clock)
        self.parts = Parts(recorder.selection)
        self.training = Training(recorder, models, self.parts)
        self.inference = Inference(recorder, models, self.parts)

    def run(self, work: Callable[..., Result], *args: Any) -> Result | None:
        """A script may have told NumPy to raise on overflow."""
        with self._lock, np.errstate(all="ignore"):
            return self._recorder.guard("steps", work, *args)

    def of_backward(self, parameters: frozenset[Parameter], replica: int, may_skip: bool) -> Receiver:
        def wanted(arrival: Arrival) -> set[str]:
            self._clock()
            self.inference.commit()
            return self.training.expect_pass(Pass(parameters, replica, may_skip, arrival))

        return _Guarded(self, wanted, lambda came: self.training.add_pass(Pass(parameters, replica, may_skip, came)))

    def of_update(
        self, lane: Lane, replica: int, describe: Callable[[Arrival], None], reached: frozenset[Parameter]
    ) -> Receiver:
        def take(arrival: Arrival) -> None:
            self.training.add_update(lane, replica, arrival, reached)
            if lane.updates == 1:
                describe(arrival)

        return _Guarded(self, lambda _: self.training.expect_update(lane, replica), take)

    def of_result(self, replicas: int) -> Receiver:
        training = self.training
        return _Guarded(self, lambda _: training.expect_result(), lambda came: training.add_result(came, replicas))

    def of_forward(self, mode: ModeKeys, replica: int) -> Receiver:
        def wanted(arrival: Arrival) -> set[str]:
            return self.inference.expect(mode, replica)

        return _Guarded(self, wanted, lambda came: self.inference.add(mode, replica, came))

    def commit(self) -> None:
        self.training.rounds.commit()
        self.inference.commit()

    def finish(self) -> None:
        self.run(self.training.finish)
        self.run(self.inference.commit)


class _Guarded:
    def __init__(
        self, receivers: Receivers, wanted: Callable[[Arrival], set[str]], take: Callable[[Arrival], None]
    ) -> None:
        self._run, self._wanted, self._take = receivers.run, wanted, take
        self.brief: Collection[str] = receivers.parts.brief

    def wanted(self, arrival: Arrival) -> Collection[str]:
        return self._run(self._wanted, arrival) or ()

    def take(self, arrival: Arrival) -> None:
        self._run(self._take, arrival)
