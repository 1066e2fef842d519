"""The one listener behind all probes. On an ordinary step it only tests a few flags."""

from __future__ import annotations

import torch

from tensortap.injector.recording.recorder import Recorder
from tensortap.injector.torch.listener import Backward, Listener
from tensortap.injector.torch.optimizers import Lane, Lanes
from tensortap.injector.torch.probes import looks, loss_graph
from tensortap.injector.torch.probes.batches import Batches
from tensortap.injector.torch.probes.carried import CarriedGradients
from tensortap.injector.torch.probes.modes import EvalMode
from tensortap.injector.torch.probes.unheld import UnheldParameters
from tensortap.injector.torch.probes.unreached import UnreachedParameters
from tensortap.injector.torch.probes.wasted import WastedGradients

#: The types of event that the probes write when they see something, so that a rule can trust their absence.
_EVENTS = (
    "broadcast",
    "carried_gradients",
    "discarded_gradients",
    "eval_mode",
    "idle_optimizer",
    "loss_input",
    "repeated_batch",
    "unheld_parameters",
    "unreached_parameters",
)
_MOST_PASSES_OF_A_LOOK = 4
#: Layers that run only now and then would otherwise ask for a look again and again.
_MOST_EXTRA_LOOKS = 8
_UNREACHED_EVERY = 8


class Probes(Listener):
    """One parameter of each optimizer is its sentinel. When that one misses a gradient, the probes look at once."""

    part = "the checks of the training loop"

    def __init__(self, recorder: Recorder, lanes: Lanes) -> None:
        self._recorder, self._guard, self._lanes = recorder, recorder.guard, lanes
        self._carried = CarriedGradients(recorder)
        self._wasted = WastedGradients(recorder)
        self._unheld = UnheldParameters(recorder, lanes)
        self._unreached = UnreachedParameters(recorder)
        self._eval_mode = EvalMode(recorder)
        self._batches = Batches(recorder)
        self._sentinels: dict[str, int] = {}
        self._step, self._looking = -1, False
        self._next_look, self._look_until, self._extra_looks = 0, -1, 0
        recorder.note("probes", events=_EVENTS)

    def before_backward(self) -> None:
        if self._carried.watched:
            self._carried.before_backward()

    def after_backward(self, backward: Backward, root: torch.Tensor | None) -> None:
        if backward.step != self._step:
            self._begin(backward.step)
        if self._carried.watched:
            self._carried.after_backward()
        for lane in backward.lanes:
            if not lane.updates:
                self._guard("the check for idle optimizers", self._wasted.passed_idle, lane)
        if (rest := self._lanes.unheld.parameters) and not self._unheld.has_seen_gradients:
            self._look_now_if(rest[-1].tensor.grad is not None)
        self._eval_mode.after_backward(backward)
        if backward.count <= _MOST_PASSES_OF_A_LOOK:
            self._batches.after_backward(backward)
            if self._looking:
                self._look_at_pass(backward, root)

    def before_update(self, lane: Lane, step: int) -> None:
        if step != self._step:
            self._begin(step)
        if not lane.updates:  # a new phase of training
            self._looking, self._look_until = True, step + 2
        if self._looking:
            self._guard("the check for discarded gradients", self._wasted.before_update, lane, step)
            self._guard("the check for unreached parameters", self._unreached.before_update, lane)
            self._choose_sentinel(lane)
        elif (index := self._sentinels.get(lane.name, -1)) >= 0 and index < len(lane.parameters):
            self._look_now_if(lane.parameters[index].tensor.grad is None)
            if self._looking:
                self._unheld.changed_at = self._wasted.changed_at = step

    def after_update(self, lane: Lane, step: int, skipped: bool) -> None:
        by_hand = not lane.name
        if by_hand and self._lanes.held:
            return  # an optimizer that never steps, whose gradients the script clears
        if by_hand and self._looking:
            self._choose_sentinel(lane)
        self._carried.after_update(lane, step, self._sentinels.get(lane.name, -1), self._looking)
        if self._eval_mode.suspects:
            self._guard("the check for eval mode", self._eval_mode.after_update, lane, step)
        if self._batches.taken:
            self._guard("the check for a repeated batch", self._batches.after_update, step)
        if self._looking:
            self._guard("the check for unheld parameters", self._unheld.after_update, step)
            self._look_until = max(self._look_until, step + self._unheld.is_unsure())
        if self._looking or (self._unreached.has_any and not step % _UNREACHED_EVERY):
            self._guard("the check for unreached parameters", self._unreached.after_update, lane, step)

    def _begin(self, step: int) -> None:
        self._step, self._looking = step, step <= self._look_until
        if step >= self._next_look:
            self._looking, self._next_look = True, looks.next_look(step)

    def _look_now_if(self, surprised: bool) -> None:
        if surprised and not self._looking and self._extra_looks < _MOST_EXTRA_LOOKS:
            self._looking, self._look_until, self._extra_looks = True, self._step + 2, self._extra_looks + 1

    def _look_at_pass(self, backward: Backward, root: torch.Tensor | None) -> None:
        self._guard("the check for unheld parameters", self._unheld.after_backward, backward.step, root)
        for lane in backward.lanes or [self._lanes.unheld]:
            self._guard("the check for discarded gradients", self._wasted.after_backward, lane, backward.step)
            self._guard("the check for unreached parameters", self._unreached.after_backward, lane)
        if root is not None and root.grad_fn is not None:
            self._guard("the check of the loss function", loss_graph.inspect, self._recorder, backward, root.grad_fn)

    def _choose_sentinel(self, lane: Lane) -> None:
        """An index rather than the parameter, which would be kept alive."""
        with_gradient = (n for n in reversed(range(len(lane.parameters))) if lane.parameters[n].tensor.grad is not None)
        self._sentinels[lane.name] = next(with_gradient, -1)
