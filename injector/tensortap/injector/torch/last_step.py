"""Adds what is still to be had of a run's last step, which no schedule can know in advance."""

from __future__ import annotations

import torch

from tensortap.core.modes import ModeKeys
from tensortap.injector.recording.recorder import Recorder
from tensortap.injector.torch.listener import Backward, Listener
from tensortap.injector.torch.models import Parameter
from tensortap.injector.torch.ops import TorchOps
from tensortap.injector.torch.optimizers import Lane
from tensortap.injector.torch.parameters import ParameterReader
from tensortap.injector.torch.shadow import Shadow


class LastStep(Listener):
    """For collections on the automatic schedule: the gradients if nothing has touched them, and the shadow weights."""

    part = "the last step"

    def __init__(self, recorder: Recorder, reader: ParameterReader, shadow: Shadow, ops: TorchOps) -> None:
        self._recorder, self._reader, self._shadow, self._ops = recorder, reader, shadow, ops
        self._marks: dict[str, tuple[int, int] | None] = {}
        self._updates: dict[str, tuple[Lane, int]] = {}

    def after_backward(self, backward: Backward, root: torch.Tensor | None) -> None:
        for lane in backward.lanes:
            fresh = backward.scaler is None and self._updates.get(lane.name, (None, -1))[1] < backward.step
            self._marks[lane.name] = _mark(lane.parameters, backward.step) if fresh else None

    def after_update(self, lane: Lane, step: int, skipped: bool) -> None:
        self._updates[lane.name] = lane, step

    def finish(self) -> None:
        last = self._recorder.steps_begun(ModeKeys.TRAIN) - 1
        due = self._recorder.passed_over(last)
        draft = self._recorder.draft(due, self._ops)
        for lane, step in self._updates.values():
            if step == last and due:
                weights = self._shadow.weights(lane, step)
                for parameter, weight in weights.items():
                    draft.add(parameter.weight, weight)
                parameters = list(weights) or lane.parameters
                if (mark := _mark(parameters, step)) and mark == self._marks.get(lane.name):
                    self._reader.read_gradients(draft, parameters, None)
        self._recorder.amend(last, draft, self._ops)


def _mark(parameters: list[Parameter], step: int) -> tuple[int, int] | None:
    """Clipping or clearing touches all gradients, so one stands for the rest."""
    gradient = parameters[-1].tensor.grad if parameters else None
    return None if gradient is None else (step, gradient._version)
