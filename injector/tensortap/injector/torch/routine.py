"""A short way through the steps that only repeat the step before.

Between PyTorch's kernels the interpreter runs with cold caches, and following a step in general takes a few hundred
microseconds: a tenth of a small model's step. But most steps of most scripts are one call of one model, one loss, one
backward pass and one update. While that goes on, this takes the place of `Training` and of its listeners. At the first
sign of anything else it tells `Training` what it has seen of the step so far, and stands aside.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from threading import get_ident
from typing import Any

import torch
from torch import nn

from tensortap.core.modes import ModeKeys
from tensortap.injector.recording.draft import Draft
from tensortap.injector.recording.recorder import Recorder
from tensortap.injector.torch.calls import Call
from tensortap.injector.torch.context import is_ordinary
from tensortap.injector.torch.listener import JUMP
from tensortap.injector.torch.ops import TorchOps
from tensortap.injector.torch.optimizers import Lanes
from tensortap.injector.torch.pattern import Pattern, batch_rows
from tensortap.injector.torch.state import Circumstances
from tensortap.injector.torch.switch import Handler, Switch
from tensortap.injector.torch.training import Training

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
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
        self._varying = training.forward.during_calls | reader.updates | reader.states
        self._tensors = reader.weights | reader.gradients
        self.pattern: Pattern | None = None
        self._thread = self._until = self._version = 0
        self._commit: Callable[[list[float]], int] | None = None
        self._taped: Taped | None = None
        self._output: weakref.ref[torch.Tensor] | None = None
        self._loss: tuple[Args, Any] | None = None
        self._root: torch.Tensor | None = None
        self._value = 0.0
        self._draft: Draft | None = None
        self._previous: tuple[Taped, Args] | None = None

    def consider(self) -> None:
        """After an update that `Training` has followed."""
        training, recorder = self._training, self._recorder
        step = recorder.steps_begun(ModeKeys.TRAIN)
        if training.due & self._varying or (until := training.next_needed(step)) <= step:
            return
        if (pattern := training.pattern()) is not None:
            self.pattern, self._switch.handler, self._thread = pattern, self.call, get_ident()
            self._value = float(training.recent_losses[-1][1])
            self._until, self._version = recorder.same_until(step, until), pattern.lane.gradient_version
            scalars = [(pattern.objective, pattern.dtype), *((slot, "float64") for slot in pattern.lane.rates)]
            self._commit = None if training.due & self._tensors else recorder.scalar_steps(scalars, training.due)

    def stand_aside(self) -> None:
        pattern, taped, loss, root, draft = self.pattern, self._taped, self._loss, self._root, self._draft
        self.pattern = self._taped = self._loss = self._root = self._draft = None
        if self._switch.handler == self.call:
            self._switch.handler = self._otherwise
        if pattern is None:
            return
        if self._previous is not None:
            (earlier, given), self._previous = self._previous, None
            self._training.rounds.earlier_calls = [call := _as_call(pattern, earlier)]
            call.labels = [label for label in given if type(label) is torch.Tensor]
        if taped is not None:
            self._training.forward.pending.append(call := _as_call(pattern, taped))
            call.outputs += filter(None, [self._output])
            if loss is not None:
                self._training.forward.loss(pattern.loss_function, *loss)
            if root is not None:
                self._training.after_backward(root, draft)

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
        self._root = root
        value = root.item()
        total, self._value = value if value <= JUMP * self._value or value <= 0 else math.nan, value
        known_finite = False
        if self._commit is None:
            training = self._training
            self._draft = self._recorder.draft(training.due, self._ops)
            if training.due & training.reader.gradients:
                known_finite = training.reader.read_gradients(self._draft, pattern.lane.parameters, None)
        for tensor in pattern.with_gradient:
            if (gradient := tensor.grad) is None:
                total = math.nan
            elif not known_finite:
                total += gradient.sum().item()
        for tensor in pattern.without_gradient:
            if tensor.grad is not None:
                total = math.nan
        if total - total == 0 and gradient is not None:
            self._version = gradient._version
        else:
            self.stand_aside()

    def update(self, pattern: Pattern, optimizer: torch.optim.Optimizer) -> bool:
        """Commits the step if this is the expected update. Nothing is needed from after it."""
        lane, training = pattern.lane, self._training
        if self._root is None or self._taped is None or optimizer is not lane.optimizer or get_ident() != self._thread:
            return False
        values = [self._value]
        for group in optimizer.param_groups:
            values.append(float(group["lr"]))
        if len(values) != len(lane.rates) + 1 or pattern.with_gradient[-1].grad is None:
            return False
        step = self._commit(values) if self._commit else self._commit_with_tensors(pattern, optimizer)
        self._previous = self._taped, self._loss[0][1:] if self._loss else ()
        self._taped = self._loss = self._root = None
        lane.last_step, lane.updates, lane.gradient_version = step, lane.updates + 1, self._version
        training.recent_losses.append((step, self._value))
        if step + 1 >= self._until:
            training.due = self._recorder.due(ModeKeys.TRAIN)
            self.stand_aside()
        return True

    def _commit_with_tensors(self, pattern: Pattern, optimizer: torch.optim.Optimizer) -> int:
        training, step = self._training, self._recorder.begin(ModeKeys.TRAIN, self._ops)
        step.draft, self._draft = self._draft or step.draft, None
        if step.draft.due & training.reader.weights:
            training.reader.read_weights(step.draft, self._lanes.with_frozen(pattern.lane, {pattern.call.layer.model}))
        step.draft.add_scalar(pattern.objective, (self._value,), pattern.dtype)
        training.read_learning_rates(step.draft, pattern.lane, optimizer)
        self._recorder.commit(step, self._ops)
        return step.number


def _as_call(pattern: Pattern, taped: Taped) -> Call:
    call = Call(pattern.call.layer, pattern.call.callee, True, True)
    call.args, call.kwargs, state = taped
    call.circumstances, call.is_routine = state if isinstance(state, Circumstances) else Circumstances.of(state), True
    return call
