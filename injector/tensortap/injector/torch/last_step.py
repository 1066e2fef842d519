"""Adds what is still to be had of a run's last step, which no schedule can know in advance."""

from __future__ import annotations

from tensortap.core.modes import ModeKeys
from tensortap.injector.recording.recorder import Recorder
from tensortap.injector.torch.listener import NEVER, Listener
from tensortap.injector.torch.ops import TorchOps
from tensortap.injector.torch.optimizers import Lanes
from tensortap.injector.torch.shadow import Shadow
from tensortap.injector.torch.training import Training


class LastStep(Listener):
    """For collections on the automatic schedule: the gradients if nothing has touched them, and the shadow weights."""

    part = "the last step"

    def __init__(self, recorder: Recorder, training: Training, lanes: Lanes, shadow: Shadow, ops: TorchOps) -> None:
        self._recorder, self._training, self._lanes, self._shadow, self._ops = recorder, training, lanes, shadow, ops

    def next_needed(self, step: int) -> int:
        return NEVER

    def finish(self) -> None:
        last = self._recorder.steps_begun(ModeKeys.TRAIN) - 1
        if not (due := self._recorder.passed_over(last)):
            return
        draft = self._recorder.draft(due, self._ops)
        updated = {lane: lane.parameters for lane in self._lanes.held if lane.last_step == last}
        for lane, weights in self._shadow.taken_at(last):
            updated[lane] = list(weights)
            for parameter, weight in weights.items():
                draft.add(parameter.weight, weight)
        for lane, parameters in updated.items():
            # Clipping or clearing touches all gradients, so one stands for the rest.
            gradients = [p.tensor.grad for p in parameters if p.tensor.grad is not None]
            if gradients and gradients[-1]._version == lane.gradient_version and not self._training.phase.backwards:
                self._training.reader.read_gradients(draft, parameters, None)
        self._recorder.amend(last, draft, self._ops)
