"""Catches the first step at which training goes non-finite. It looks at every step, sampled or not."""

from __future__ import annotations

import math

import torch
from torch.nn.parameter import is_lazy

from tensortap.core.modes import ModeKeys
from tensortap.injector.recording.recorder import Recorder
from tensortap.injector.torch import blame
from tensortap.injector.torch.calls import Call
from tensortap.injector.torch.finite import flaws_of, look_finite
from tensortap.injector.torch.incident import save_incident
from tensortap.injector.torch.listener import NEVER, Backward, Listener
from tensortap.injector.torch.models import Parameter
from tensortap.injector.torch.ops import TorchOps
from tensortap.injector.torch.optimizers import Lane, Lanes
from tensortap.injector.torch.shadow import Shadow
from tensortap.injector.torch.switch import Switch
from tensortap.injector.torch.training import Training

_MOST_PASSES = 256
#: A GradScaler that has skipped this many updates in a row, down to a scale below 1, is not just finding its scale.
_MOST_SKIPS = 8


class NonFiniteWatch(Listener):
    """The loss and the gradients are checked after each backward pass; on a device, after the last of a step.

    The weights are checked after an update while a shadow copy of them is kept, and with the gradients if they are
    float16. Otherwise an update that spoils them shows in the next step's loss, and is traced back from there.
    """

    part = "the check for NaN"

    def __init__(
        self, recorder: Recorder, training: Training, lanes: Lanes, switch: Switch, shadow: Shadow, ops: TorchOps
    ) -> None:
        self._recorder, self._training, self._lanes, self._shadow, self._ops = recorder, training, lanes, shadow, ops
        self._investigator = blame.Investigator(switch, lanes, recorder.options.nan_replay)
        self._passes: list[Backward] = []
        self._unchecked: list[torch.Tensor | None] = []
        self._expected = 1
        self._exempt: set[Parameter] = set()
        self._checked_updates: dict[Lane, int] = {}
        self._skips, self._first_skip = 0, 0
        self._done = False

    def next_needed(self, step: int) -> int:
        return step if any(lane.has_float16 for lane in self._lanes.held) else NEVER

    def after_backward(self, backward: Backward, root: torch.Tensor | None) -> None:
        if self._done:
            return
        self._passes = [*self._passes[-_MOST_PASSES:], backward] if backward.count > 1 else [backward]
        loss = backward.loss
        if isinstance(loss, float):
            self._check(math.isfinite(loss))
            return
        self._unchecked.append(loss)
        if backward.count >= self._expected or backward.in_closure:
            self._check(True)

    def before_update(self, lane: Lane, step: int) -> None:
        if self._unchecked:
            self._check(True)

    def after_update(self, lane: Lane, step: int, skipped: bool) -> None:
        if self._done:
            return
        if self._passes:
            self._expected = self._passes[-1].count
        if not skipped:
            self._skips = 0
        else:
            self._skips, self._first_skip = self._skips + 1, self._first_skip if self._skips else step
        if self._shadow.last == (lane, step):
            if not look_finite(self._weights(lane)):
                self._check_update(lane, self._training.rounds.calls)
            self._checked_updates[lane] = step

    def finish(self) -> None:
        if self._unchecked:
            self._check(True)
        for lane in [*self._lanes.held, self._lanes.unheld]:
            if not self._done and not look_finite(self._weights(lane)):
                self._check_update(lane, self._calls_of_last_update())
        # A script may raise on a bad loss, or a loss function on a bad input, before any backward pass.
        calls = [call for call in self._training.forward.pending if call.with_grad and call.training]
        bad_loss = any(not math.isfinite(value) for call in calls for _, value, _ in call.terms)
        if not self._done and calls and (bad_loss or flaws_of(calls[-1].labels) or blame.flawed_input(calls[0])):
            step = self._recorder.steps_begun(ModeKeys.TRAIN)
            passes = [Backward(step, 1, math.nan, calls, self._lanes.held, None, False, False)]
            self._report(self._investigator.investigate(passes, calls), step, {})

    def _check(self, loss_is_finite: bool) -> None:
        last, losses, self._unchecked = self._passes[-1], self._unchecked, []
        lanes, tensors = last.lanes or [self._lanes.unheld], losses.copy()
        # Gradients that overflow under a scaler are routine: it skips the update and lowers the scale.
        gradients = last.scaler is None or (self._skips >= _MOST_SKIPS and last.scaler.get_scale() < 1)
        for lane in lanes:
            if gradients and not last.gradients_are_finite:
                tensors += [parameter.tensor.grad for parameter in lane.parameters]
            if lane.has_float16 or not lane.updates:
                tensors += self._weights(lane)
        if not (loss_is_finite and look_finite(tensors)):
            self._look_closely(last, lanes, loss_is_finite and not flaws_of(losses), gradients)

    def _weights(self, lane: Lane) -> list[torch.Tensor]:
        return [
            parameter.tensor.data
            for parameter in lane.parameters
            if parameter not in self._exempt and not is_lazy(parameter.tensor)
        ]

    def _look_closely(self, last: Backward, lanes: list[Lane], loss_is_finite: bool, gradients: bool) -> None:
        for lane in self._lanes.held or lanes:
            if not lane.updates:  # such as the -inf that forbids a transition in a CRF
                self._exempt.update(self._spoilt(lane))
            elif not self._done:
                self._check_update(lane, self._calls_of_last_update())
        bad_gradients = gradients and flaws_of(p.tensor.grad for lane in lanes for p in lane.parameters)
        if not self._done and (bad_gradients or not loss_is_finite):
            rounds = self._training.rounds
            earlier = rounds.calls if rounds.step and rounds.step.number == last.step else []
            calls = [*earlier, *self._training.forward.pending, *self._training.phase.calls]
            verdict = self._investigator.investigate(self._passes, calls)
            self._report(verdict, self._first_skip if last.scaler and loss_is_finite else last.step, {}, last.step)

    def _check_update(self, lane: Lane, calls: list[Call]) -> None:
        step = lane.last_step
        if step is not None and self._checked_updates.get(lane) != step and (spoilt := self._spoilt(lane)):
            self._report(blame.spoilt_by_update(lane, spoilt, calls), step, self._shadow.weights(lane, step))

    def _spoilt(self, lane: Lane) -> list[Parameter]:
        return [p for p in lane.parameters if p not in self._exempt and flaws_of([p.tensor])]

    def _calls_of_last_update(self) -> list[Call]:
        return self._training.rounds.calls or self._training.rounds.earlier_calls

    def _report(
        self, verdict: blame.Verdict, step: int, weights: dict[Parameter, torch.Tensor], saved_at: int | None = None
    ) -> None:
        self._done, self._passes = True, []
        verdict.facts["recent_losses"] = [(at, float(loss)) for at, loss in self._training.recent_losses]
        saved_at = step if saved_at is None else saved_at
        save_incident(self._recorder, self._ops, self._lanes.models.live, verdict, step, saved_at, weights)
