"""The script's calls of its models: what to read during each, and whether it was training or evaluation."""

from __future__ import annotations

import time
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from tensortap.core.kinds import ACTIVATIONS, PARAMETERS, Kind
from tensortap.core.modes import ModeKeys
from tensortap.injector.recording.recorder import Recorder
from tensortap.injector.torch import discovery, losses
from tensortap.injector.torch.activations import Activations
from tensortap.injector.torch.calls import Call, Callee
from tensortap.injector.torch.context import may_backpropagate
from tensortap.injector.torch.evaluation import Evaluation
from tensortap.injector.torch.models import Layer, Models
from tensortap.injector.torch.ops import TorchOps
from tensortap.injector.torch.plain import ORDINARY
from tensortap.injector.torch.state import Circumstances, Habits
from tensortap.injector.torch.trees import tensors_in

TRAIN, EVAL = ModeKeys.TRAIN, ModeKeys.EVAL
#: A script that calls a recurrent cell in a loop makes many calls a step; the first ones are followed.
_MOST_PENDING = 64
#: Training needs functional losses only to name its objective, which the first calls settle.
_CALLS_WATCHED_FOR_NAMES = 8
_MOST_FRUITLESS_WATCHES = 3


class Forward:
    """`train_due` is always the collections due at the TRAIN step that a call made now would be part of."""

    def __init__(self, recorder: Recorder, models: Models, ops: TorchOps) -> None:
        self._recorder, self._models, self._ops = recorder, models, ops
        self.names = losses.LossNames(models)
        self.evaluation = Evaluation(recorder, ops, self.names)
        self.watch = losses.FunctionalLossWatch(self._functional_loss)
        self.in_backward = False
        self.pending: list[Call] = []
        self._callees: weakref.WeakKeyDictionary[Layer, Callee] = weakref.WeakKeyDictionary()
        self._trained_now: set[Layer] = set()
        self._watched: tuple[Callee, ModeKeys] | None = None
        may_hold = recorder.selection.that_may_hold
        self.activations = may_hold(ACTIVATIONS)
        self._weights, self._losses = may_hold(PARAMETERS), may_hold([Kind.LOSS])
        self.labels = may_hold([Kind.LABEL, Kind.PREDICTION])
        self._during_calls = self.activations | self.labels

    def begin(
        self, layer: Layer, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], train_due: int
    ) -> Call | None:
        if self.pending:
            if (first := self.pending[0]).is_routine:
                first.follow_late(self._is_in_backward)
                first.callee.has_company = True
            self._settle(layer)
            if len(self.pending) >= _MOST_PENDING:
                return None
        callee = self._callees.get(layer)
        if callee is None:
            callee = self._callees[layer] = Callee(Habits(module), discovery.is_compiled(module))
        callee.count, callee.called = callee.count + 1, weakref.ref(module)
        call = Call(layer, callee, may_backpropagate(), module.training)
        fate = call.fate
        due = 0 if fate is TRAIN else self.evaluation.due(layer)
        if fate is not EVAL or (call.with_grad and (call.training or layer.learns)):
            due |= 0 if self._was_read(layer) else train_due
        if due & self._during_calls:
            call.draft = self._recorder.draft(due, self._ops)
        if call.with_grad:
            call.args, call.kwargs, call.circumstances = args, kwargs, Circumstances(module, callee.habits)
        self.pending.append(call)
        return call

    def observer(self, call: Call) -> Activations | None:
        """A first call is always watched, to learn the order of the layers."""
        draft = call.draft
        wanted = draft is not None and draft.due & self.activations and not draft.shards_only
        first = call.callee if call.callee.count == 1 else None
        if wanted or first:
            return Activations(call.layer, self._models, draft if wanted else None, first)
        return None

    def end(self, call: Call, module: nn.Module, output: Any) -> None:
        callee, outputs = call.callee, tensors_in(output)
        if callee.count == 1:
            callee.habits.learn(module)
        if call.with_grad:
            call.follow(outputs, self._is_in_backward)
        scalars = [tensor for tensor in outputs if not tensor.ndim and tensor.is_floating_point()]
        if scalars:
            self._take_own_loss(call, output, scalars)
        mode = TRAIN if call.with_grad and call.training else EVAL
        wanted = call.draft is not None and call.draft.due & self.labels
        if mode is TRAIN:
            wanted = wanted or callee.count <= _CALLS_WATCHED_FOR_NAMES or call.fate is EVAL
        elif call.fate is not TRAIN:
            wanted = self._read_weights(call) & self._losses or wanted
        if wanted and callee.fruitless[mode] < _MOST_FRUITLESS_WATCHES:
            callee.fruitless[mode] += 1
            self._watched = callee, mode
            self.watch.start()

    def loss(self, stem: str, arguments: Any, result: Any) -> None:
        """A loss function has returned. It counts towards the latest call that it can have come from."""
        if type(result) not in ORDINARY or not result.is_floating_point() or not result.numel():
            return
        losses.mark(result, stem)
        for call in reversed(self.pending):
            if call.with_grad or not result.requires_grad:
                if len(call.terms) < _MOST_PENDING:
                    call.terms.append(
                        (stem, self._ops.scalar(result.detach().mean() if result.ndim else result), result.dtype)
                    )
                    self._take_labels(call, stem, arguments)
                return

    def take_reached(self) -> list[Call]:
        """After a backward pass: the calls that it went through."""
        reached = [call for call in self.pending if call.reached]
        # The loss may come from inner features, or the pass from a checkpoint that runs the model a second time.
        reached = reached or [call for call in self.pending[-1:] if call.with_grad]
        self.pending = [call for call in self.pending if call not in reached]
        for call in reached:
            call.layer.learns = True
            call.was(TRAIN)
            self._trained_now.add(call.layer)
        return reached

    def take_helpers(self) -> list[Call]:
        """At an update: the calls that served the step without being trained, such as a teacher's."""
        helpers = []
        for call in self.pending:
            if call.terms or (call.layer.learns and not call.training):
                self.evaluation.add(call)
            else:
                call.was(TRAIN)
                helpers += [] if call.layer in self._trained_now else [call]
        self.pending = []
        self.evaluation.finish()
        return sorted(helpers, key=lambda call: not call.with_grad)

    def take_all_with_grad(self) -> list[Call]:
        for call in self.pending:
            call.reached = call.with_grad
        return self.take_reached()

    def end_phase(self) -> None:
        self._trained_now = set()

    def finish(self) -> None:
        """Calls that no update follows were evaluation, unless the run ended in the middle of a step."""
        for call in self.pending:
            if call.fate is not TRAIN or not call.with_grad:
                self.evaluation.add(call)
        self.pending = []
        self.evaluation.finish()

    def _settle(self, upcoming: Layer) -> None:
        """Hands over the calls that are evaluation for sure: those with a loss, or in eval mode, or in a loop."""

        def is_over(call: Call) -> bool:
            in_loop = call.layer is upcoming and not call.training and call.fate is not TRAIN
            return in_loop or not call.may_be_reached()

        over = [call for call in self.pending if is_over(call)]
        mid_step = len(over) < len(self.pending) or bool(self._trained_now)
        for call in over:
            repeated = call.layer is upcoming and (call.with_grad, call.training) == self._manner(upcoming)
            if call.terms or (call.layer.learns and not call.training) or (repeated and not mid_step):
                self.pending = [call for call in self.pending if call not in over]
                for finished in over:
                    self.evaluation.add(finished)
                return

    @staticmethod
    def _manner(layer: Layer) -> tuple[bool, bool]:
        module = layer.module()
        return may_backpropagate(), module is not None and module.training

    def _was_read(self, layer: Layer) -> bool:
        """A step keeps the activations of a layer's first training call: with accumulation, the first micro-batch."""
        return layer in self._trained_now or (
            len(self.pending) > 2 and sum(call.layer is layer and call.may_be_reached() for call in self.pending) > 2
        )

    def _is_in_backward(self) -> bool:
        return self.in_backward

    def _read_weights(self, call: Call) -> int:
        """For a call that looks like evaluation. Returns what is due at its step."""
        due = self.evaluation.due(call.layer)
        # The health record of a run that trains has its weights already.
        wanted = due & self._weights & ~(self._recorder.selection.automatic if self._recorder.steps_begun(TRAIN) else 0)
        if wanted:
            began, call.weights = time.perf_counter(), self._recorder.draft(wanted, self._ops)
            for parameter in call.layer.model.parameters:
                call.weights.add(parameter.weight, parameter.tensor)
            call.weights.seconds = time.perf_counter() - began
        return due

    def _take_own_loss(self, call: Call, output: Any, scalars: list[torch.Tensor]) -> None:
        """Many models return their loss, beside their logits or alone."""
        own = output.get("loss") if isinstance(output, Mapping) else scalars[0] if len(scalars) == 1 else None
        if isinstance(own, torch.Tensor) and type(own) in ORDINARY and not own.ndim:
            if call.callee.count == 1 and len(call.terms) == 1:
                call.callee.loss_stem = losses.stem_of(own) if own.requires_grad else call.terms[0][0]
            call.terms = [term for term in call.terms if term[0] != call.callee.loss_stem]
            call.terms.append((call.callee.loss_stem, self._ops.scalar(own), own.dtype))

    def _take_labels(self, call: Call, stem: str, arguments: Any) -> None:
        given = tensors_in(arguments)
        for tensor in given[1:] if call.with_grad else ():
            if not tensor.requires_grad:
                call.labels.append(tensor)
        if call.draft is not None and call.draft.due & self.labels:
            for kind, tensor in zip((Kind.PREDICTION, Kind.LABEL), given, strict=False):
                call.draft.add(self.names.slot(stem, kind), tensor)

    def _functional_loss(self, stem: str, arguments: Any, result: Any) -> None:
        if self._watched is not None:
            self._watched[0].fruitless[self._watched[1]] = 0
        self._recorder.guard("functional losses", self.loss, stem, arguments, result)
