"""A short way through the steps that only repeat the step before.

Between PyTorch's kernels the interpreter runs with cold caches, and following a step in general takes a few hundred
microseconds: a tenth of a small model's step. But most steps of most scripts are one call of one model, one loss, one
backward pass and one update. While that goes on, this takes the place of `Training` and of its listeners. At the first
sign of anything else it tells `Training` what it has seen of the step so far, and stands aside.
"""

from __future__ import annotations

import math
import weakref
from threading import get_ident
from typing import Any

import torch
from torch import nn

from tensortap.core.modes import ModeKeys
from tensortap.injector.recording.draft import Draft
from tensortap.injector.recording.recorder import Recorder
from tensortap.injector.torch.activations import Activations
from tensortap.injector.torch.calls import Call
from tensortap.injector.torch.context import is_ordinary
from tensortap.injector.torch.intake import Intake
from tensortap.injector.torch.listener import JUMP
from tensortap.injector.torch.ops import TorchOps
from tensortap.injector.torch.optimizers import Lanes
from tensortap.injector.torch.pattern import Pattern, batch_rows
from tensortap.injector.torch.state import Circumstances
from tensortap.injector.torch.switch import Args, Handler, Kwargs, Switch
from tensortap.injector.torch.training import Training

#: A call's arguments, and the state of PyTorch's generator before it or, if there is more to it, all circumstances.
Taped = tuple[Args, Kwargs, torch.Tensor | Circumstances]


class Routine:
    """`pattern` is the step that is expected again; None while `Training` is in charge.

    The methods are flat on purpose: with cold caches, each further function costs some microseconds.
    """

    def __init__(
        self, recorder: Recorder, training: Training, lanes: Lanes, switch: Switch, ops: TorchOps, otherwise: Handler
    ) -> None:
        self._recorder, self._training, self._lanes, self._switch, self._ops = recorder, training, lanes, switch, ops
        self._otherwise, reader = otherwise, training.reader
        self._varying = training.forward.labels | reader.updates | reader.states
        tensors = reader.weights | reader.gradients | training.forward.activations
        self._varying |= tensors & recorder.selection.automatic  # the cost of those has to be measured
        self.pattern: Pattern | None = None
        self._intake: Intake | None = None
        self._thread = self._until = self._version = 0
        self._watches = self._is_sound = False
        self._taped: Taped | None = None
        self._activations: Draft | None = None
        self._output: weakref.ref[torch.Tensor] | None = None
        self._loss: tuple[Args, Any] | None = None
        self._root: torch.Tensor | None = None
        self._value = 0.0
        self._previous: tuple[Taped, Args] | None = None

    @property
    def is_in_step(self) -> bool:
        return self._taped is not None

    def consider(self) -> None:
        """After an update that `Training` has followed."""
        training, recorder = self._training, self._recorder
        step = recorder.steps_begun(ModeKeys.TRAIN)
        if training.due & self._varying or (until := training.next_needed(step)) <= step:
            return
        if (pattern := training.pattern()) is None:
            return
        due = 0 if recorder.muted else training.due
        self._watches = bool(due & training.forward.activations)
        if self._watches and not pattern.call.callee.shows_its_layers:
            return
        weights = self._lanes.with_frozen(pattern.lane, {pattern.call.layer.model})
        self._intake = Intake(recorder, training.reader, self._ops, pattern, weights, due)
        self.pattern, self._switch.handler, self._thread = pattern, self.call, get_ident()
        self._value = float(training.recent_losses[-1][1])
        self._until, self._version = recorder.same_until(step, until), pattern.lane.gradient_version

    def stand_aside(self) -> None:
        pattern, intake, taped, loss, root = self.pattern, self._intake, self._taped, self._loss, self._root
        activations = self._activations
        self.pattern = self._intake = self._taped = self._loss = self._root = self._activations = None
        if self._switch.handler == self.call:
            self._switch.handler = self._otherwise
        if pattern is None or intake is None:
            return
        if self._previous is not None:
            (earlier, given), self._previous = self._previous, None
            self._training.rounds.earlier_calls = [call := _as_call(pattern, earlier)]
            call.labels = [label for label in given if type(label) is torch.Tensor]
        if taped is not None:
            self._training.forward.pending.append(call := _as_call(pattern, taped))
            call.draft = activations
            call.outputs += filter(None, [self._output])
            if loss is not None:
                self._training.forward.loss(pattern.loss_function, *loss)
            if root is not None:
                self._training.after_backward(root, intake.take_gradients() if self._is_sound else None)

    def call(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        """The switch's handler while there is a pattern."""
        pattern, switch = self.pattern, self._switch
        if pattern is None or get_ident() != self._thread or not is_ordinary():
            return self._otherwise(module, args, kwargs)
        taped: Taped | None = None
        if self._taped is not None:
            if self._loss is not None or type(module).__name__ != pattern.loss_function or kwargs:
                return self._otherwise(module, args, kwargs)
        elif not (
            module is pattern.called()
            and module.training
            and getattr(pattern.call.layer.module(), "training", False)
            and torch.is_grad_enabled()
            and batch_rows(args) == pattern.rows
        ):
            return self._otherwise(module, args, kwargs)
        elif pattern.has_habits or torch._C._is_any_autocast_enabled():
            circumstances = self._recorder.guard(Training.part, Circumstances, module, pattern.call.callee.habits)
            taped = args, kwargs, circumstances or torch.default_generator.get_state()
        else:
            taped = args, kwargs, torch.default_generator.get_state()
        switch.handler = None
        try:
            if self._watches and taped is not None and self._intake is not None:
                self._activations = draft = self._intake.draft()
                models = self._lanes.models
                observer = Activations(pattern.call.layer, models, draft, None)
                output = switch.watched(module, args, kwargs, observer, models.known, _ignore, self._recorder.guard)
            else:
                output = switch.run(module, *args, **kwargs)
        finally:
            switch.handler = self.call if self.pattern else self._otherwise
        if taped is None:
            self._loss = args, output
        elif self.pattern is not None:
            self._taped, self._output = taped, weakref.ref(output) if type(output) is torch.Tensor else None
        return output

    def takes_backward(self, pattern: Pattern, root: torch.Tensor | None) -> bool:
        """The gradients must have been cleared since the last one."""
        gradient = pattern.with_gradient[-1].grad
        return (
            self._taped is not None
            and self._root is None
            and (gradient is None or gradient._version != self._version)
            and type(root) is torch.Tensor
            and not root.ndim
            and get_ident() == self._thread
            and is_ordinary()
        )

    def after_backward(self, pattern: Pattern, root: torch.Tensor) -> None:
        self._root, before, self._value = root, self._value, root.item()
        is_usual = math.isfinite(self._value) and (self._value <= JUMP * before or self._value <= 0)
        self._is_sound = is_usual and self._intake is not None and self._intake.read_gradients()
        if self._is_sound and (gradient := pattern.with_gradient[-1].grad) is not None:
            self._version = gradient._version
        else:
            self.stand_aside()

    def update(self, pattern: Pattern, optimizer: torch.optim.Optimizer) -> bool:
        """Commits the step if this is the expected update. Nothing is needed from after it."""
        lane, training, intake = pattern.lane, self._training, self._intake
        if self._root is None or self._taped is None or optimizer is not lane.optimizer or get_ident() != self._thread:
            return False
        values = [self._value]
        for group in optimizer.param_groups:
            values.append(float(group["lr"]))
        if len(values) != len(lane.rates) + 1 or pattern.with_gradient[-1].grad is None or intake is None:
            return False
        if (step := intake.commit(values, self._activations)) is None:
            return False
        self._previous = self._taped, self._loss[0][1:] if self._loss else ()
        self._taped = self._loss = self._root = self._activations = None
        lane.last_step, lane.updates, lane.gradient_version = step, lane.updates + 1, self._version
        training.recent_losses.append((step, self._value))
        if step + 1 >= self._until:
            training.due = self._recorder.due(ModeKeys.TRAIN)
            self.stand_aside()
        return True


def _ignore(module: nn.Module, arguments: Any, output: Any) -> None:
    """A loss module inside the model gives the objective, which is read from the root of the backward pass."""


def _as_call(pattern: Pattern, taped: Taped) -> Call:
    call = Call(pattern.call.layer, pattern.call.callee, True, True)
    call.args, call.kwargs, state = taped
    call.circumstances, call.is_routine = state if isinstance(state, Circumstances) else Circumstances.of(state), True
    return call
