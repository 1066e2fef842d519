"""Turns what an adapter sees into transfers. In a graph this runs once, while the step is traced."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from tensortap.core.format.events.base import OptimizerEvent
from tensortap.core.format.events.wiring import LooksAheadEvent
from tensortap.core.kinds import Kind, TensorInfo
from tensortap.core.modes import ModeKeys
from tensortap.injector.graph.arrays import SparseGradient
from tensortap.injector.graph.boundaries import TrackedOptimizer
from tensortap.injector.graph.dispatcher import Dispatcher
from tensortap.injector.graph.forward_log import ForwardLog, activations_of
from tensortap.injector.graph.models import ByIdentity, Models, Parameter
from tensortap.injector.graph.passes import (
    GRADIENT_NORMS,
    LOSS,
    RATE,
    ROWS,
    SCALE,
    SKIPPED,
    UPDATES,
    WEIGHT_NORMS,
    BackwardPass,
)
from tensortap.injector.graph.transfers import (
    ACTIVATIONS,
    BATCH,
    GRADIENTS,
    STATE,
    WEIGHTS,
    Received,
    Tensors,
    Transfer,
    joined,
)
from tensortap.injector.naming import FIRST_OPTIMIZER, numbered
from tensortap.injector.recording.recorder import Recorder
from tensortap.injector.recording.selection import Slot

Pairs = Sequence[tuple[Any, Any]]


class Backend(Protocol):
    """What an adapter must tell `Observer` about its framework's tensors. The defaults are for eager code."""

    def context(self) -> Any:
        """The graph or trace that is being built, if any."""
        return None

    def replica(self) -> tuple[int, int]:
        """The number of the replica that is running, and how many this process has."""
        return 0, 1

    def tensor(self, value: Any) -> Any:
        """`value` as a dense tensor, or as `SparseGradient`, that autograd does not follow. None if it is neither."""

    def read(self, variable: Any) -> Any: ...

    def mean(self, tensor: Any) -> Any: ...

    def rows(self, tensor: Any) -> Any:
        """The length of its first axis."""
        return len(tensor) if tensor.ndim else None

    def squared_norms(self, tensors: Sequence[Any]) -> Any:
        """A vector of the sums of squares of tensors and sparse gradients. An empty tuple in a compiled step."""

    def send(self, transfer: Transfer) -> None: ...


@dataclass
class OptimizerCall:
    """An optimizer that is about to be applied to (gradient, variable) pairs.

    Attributes:
        late_rate: Gives the learning rate after the update, if only the script's own schedule could tell it before.
        scale: The factor that the gradients still carry.
        updates: How many updates it has made, if it counts them.
        was_skipped: Gives, after the update, whether it was dropped because the gradients had overflowed.
        state: Gives (variable, key, state variable) for the optimizer's state.
        moves_each_time: False if the optimizer itself accumulates gradients over several calls.
        unsent: The transfer from before it, if that has only numbers and so can go with the one from after.
    """

    optimizer: Any
    kind: str
    pairs: Pairs
    rate: Any = None
    late_rate: Callable[[], Any] = lambda: None
    scale: Any = None
    settings: Callable[[], Mapping[str, Any]] = dict
    state: Callable[[], Iterable[tuple[Any, str, Any]]] = tuple
    moves_each_time: bool = True
    updates: Any = None
    was_skipped: Callable[[], Any] = lambda: None
    unsent: Transfer | None = None


class Observer:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.models = Models(recorder)
        self.dispatcher = Dispatcher(recorder, self.models)
        self._optimizers: ByIdentity[TrackedOptimizer] = ByIdentity()
        self._named: dict[str, TrackedOptimizer] = {}

    def move_to(self, recorder: Recorder) -> None:
        """Goes on in a new attempt. The graphs that have been traced hold slots of the old selection, so that stays."""
        recorder.selection = self.recorder.selection
        self.recorder = recorder
        self.models.move_to(recorder)
        self.dispatcher.move_to(recorder)
        for tracked in self._named.values():
            tracked.updates = 0

    def backward(self, backend: Backend, log: ForwardLog, loss: Any, pairs: Pairs) -> None:
        """Reports a backward pass. `loss` is what was differentiated, with any scale still in it."""
        replica, _ = backend.replica()
        activations = self._activations(log)
        parameters = self.models.parameters([variable for _, variable in pairs])
        gradients = _gradients(backend, parameters, pairs)
        reached = _reached(parameters, pairs)
        if not reached:
            return
        # A few show an update by hand. A weight that is not finite shows in the loss or in the gradients.
        dense = [parameter for parameter, gradient in gradients.items() if not isinstance(gradient, SparseGradient)]
        checked = list(dict.fromkeys([*sorted(dense, key=lambda one: math.prod(one.shape))[:2], *dense[-1:]]))
        norms = backend.squared_norms(list(gradients.values()))
        numbers = {
            LOSS: loss if log.unscaled is None else log.unscaled,
            SCALE: log.scale,
            ROWS: _rows(backend, _of_kind(activations, Kind.MODEL_INPUT)),
            GRADIENT_NORMS: norms,
            WEIGHT_NORMS: backend.squared_norms(list(_weights(backend, checked).values())) if checked else None,
            **self._terms(backend, log),
        }
        if loss is None:
            self.recorder.gap("The loss", "The gradients came from no backward pass that was seen.")
        parts = {
            ACTIVATIONS: lambda: activations,
            GRADIENTS: lambda: gradients,
            WEIGHTS: lambda: _weights(backend, _with_frozen(parameters, activations)),
            **_batch_part(activations, Kind.MODEL_INPUT, Kind.LABEL),
        }
        measured = [] if isinstance(norms, tuple) else list(gradients)
        pass_of = functools.partial(BackwardPass, reached, replica, log.may_skip, log.token, measured)
        receiver = self.dispatcher.of_backward(pass_of)
        self._note_direction(log, activations)
        backend.send(Transfer(receiver, _present(numbers), parts))

    def unfinished(self, backend: Backend, log: ForwardLog, loss: Any, variables: Sequence[Any]) -> None:
        """Reports a training forward pass. It is a skipped step if its loss is not finite and no backward follows."""
        activations = self._activations(log)
        parameters = self.models.parameters(variables)
        if not parameters:
            return
        parts = {
            ACTIVATIONS: lambda: activations,
            WEIGHTS: lambda: _weights(backend, _with_frozen(parameters, activations)),
        }
        receiver = self.dispatcher.of_unfinished(frozenset(parameters), log.token)
        backend.send(Transfer(receiver, {LOSS: loss, **self._terms(backend, log)}, parts))

    def before_update(self, backend: Backend, update: OptimizerCall, with_tensors: bool = True) -> None:
        """Reports an update. Without `with_tensors`, one backward pass has sent the weights and gradients already."""
        parameters = self.models.parameters([variable for _, variable in update.pairs])
        tracked = self._track(update.optimizer, frozenset(parameters))
        parts: dict[str, Callable[[], Tensors]] = {}
        if with_tensors:
            parts[GRADIENTS] = lambda: _gradients(backend, parameters, update.pairs)
            parts[WEIGHTS] = lambda: _weights(backend, _with_frozen(parameters, {}))
        if self.dispatcher.parts.ever_due(STATE):
            parts[STATE] = lambda: self._state(backend, update)
        kind = update.kind
        settings = dict(update.settings()) if not tracked.updates else {}

        def describe(received: Received) -> None:
            self.models.note_counts({parameter for one in self._named.values() for parameter in one.parameters})
            self.recorder.note(
                OptimizerEvent(
                    step=tracked.last_step,
                    name=tracked.name,
                    kind=kind,
                    groups=[_present({"lr": received.number(RATE), **settings})],
                    parameters=[parameter.name for parameter in parameters],
                    earlier_updates=int(received.number(UPDATES) or 0),
                ),
                f"{tracked.name} {tracked.last_step}",
            )

        reached = _reached(parameters, update.pairs)
        receiver = self.dispatcher.of_update(tracked, backend.replica()[0], describe, reached)
        numbers = {RATE: update.rate, SCALE: update.scale, UPDATES: update.updates}
        transfer = Transfer(receiver, _present(numbers), parts)
        if parts:
            backend.send(transfer)
        else:
            update.unsent = transfer

    def after_update(self, backend: Backend, update: OptimizerCall) -> None:
        parameters = self.models.parameters([variable for _, variable in update.pairs])
        parts = {WEIGHTS: lambda: _weights(backend, parameters)}
        measures = update.moves_each_time and self.recorder.selection.form(-1).update
        receiver = self.dispatcher.of_result(self._track(update.optimizer, frozenset(parameters)), backend.replica()[1])
        numbers = _present({SKIPPED: update.was_skipped(), RATE: update.late_rate()})
        transfer = Transfer(receiver, numbers, parts if measures else {})
        backend.send(transfer if update.unsent is None else joined(update.unsent, transfer))

    def forward(self, backend: Backend, log: ForwardLog, mode: ModeKeys) -> None:
        activations = self._activations(log)
        parts = {ACTIVATIONS: lambda: activations, WEIGHTS: lambda: _weights(backend, _with_frozen([], activations))}
        parts = {name: part for name, part in parts.items() if self.dispatcher.parts.ever_due(name) and activations}
        if mode is ModeKeys.EVAL:
            parts |= _batch_part(activations, Kind.MODEL_INPUT, Kind.LABEL, Kind.PREDICTION)
        batches = [log.batch, *_of_kind(activations, Kind.MODEL_INPUT), *_of_kind(activations, Kind.PREDICTION)]
        numbers = _present({LOSS: log.loss, ROWS: _rows(backend, batches), **self._terms(backend, log)})
        backend.send(Transfer(self.dispatcher.of_forward(mode, backend.replica()[0]), numbers, parts))

    def metrics(self, mode: ModeKeys, values: Mapping[str, float]) -> None:
        scalars = {self.models.slot(TensorInfo(name, Kind.METRIC)): value for name, value in values.items()}
        steps = self.dispatcher.training if mode is ModeKeys.TRAIN else self.dispatcher.inference
        self.dispatcher.run(steps.add_scalars, scalars)

    def evaluated(self, stem: str, loss: float, rows: int, step: int | None) -> None:
        """A loss that the script computed, on `rows` samples, from the output of this EVAL step or a recent one."""
        self.dispatcher.run(self.dispatcher.inference.add_loss, self._term(stem), loss, rows, step)

    def _note_direction(self, log: ForwardLog, activations: Tensors) -> None:
        """With one input there is no encoder, and with no causal layer at all there is no decoder."""
        layers = [layer for one, _ in log.sequence_layers if (layer := self.models.layer(one))]
        if layers and len(_of_kind(activations, Kind.MODEL_INPUT)) == 1:
            looks_ahead = not any(is_causal for _, is_causal in log.sequence_layers)
            event = LooksAheadEvent(step=0, model=layers[0].model.name, looks_ahead=looks_ahead, layer=layers[0].stem)
            self.recorder.note(event)

    def _term(self, stem: str) -> Slot:
        return self.models.slot(
            TensorInfo(f"{stem}_output_0", Kind.LOSS, layer_type=stem, order=self.models.next_place())
        )

    def _activations(self, log: ForwardLog) -> Tensors:
        activations = activations_of(log, self.models)
        seen = {key.layer for key in activations}
        hidden = dict.fromkeys(
            layer.stem for layer in map(self.models.layer, log.hidden) if layer and layer not in seen
        )
        if hidden and self.dispatcher.parts.ever_due(ACTIVATIONS):
            self.recorder.gap(
                f"Activations of {', '.join(list(hidden)[:4])}{' and others' if len(hidden) > 4 else ''}",
                "They run in a loop, a branch or a compiled function of their own, which their tensors cannot leave.",
            )
        return activations

    def _terms(self, backend: Backend, log: ForwardLog) -> Tensors:
        if backend.replica()[1] > 1:
            self.recorder.gap(
                "Other replicas' activations, and the terms of the loss",
                "Activations are the first replica's share of the batch. The loss and gradients are summed over all.",
            )
            return {}
        return {
            (self._term(one.stem), call): backend.mean(one.tensors[Kind.LOSS]) for call, one in enumerate(log.terms)
        }

    def _state(self, backend: Backend, update: OptimizerCall) -> Tensors:
        state = {}
        for variable, key, value in update.state():
            (parameter,) = self.models.parameters([variable])
            slot = parameter.slot(f"optimizer/{parameter.name}/{key}", Kind.OPTIMIZER_STATE, parameter=parameter.name)
            state[slot] = backend.read(value)
        return _present(state)

    def _track(self, optimizer: Any, parameters: frozenset[Parameter]) -> TrackedOptimizer:
        """Tracks an optimizer. One that replaces another takes its name, so the loss and learning rate keep theirs."""
        tracked = self._optimizers.get(optimizer)
        if tracked is None:
            names = (name for name, old in self._named.items() if _is_replaced(old, parameters))
            tracked = TrackedOptimizer(next(names, None) or numbered(FIRST_OPTIMIZER, self._named), parameters)
            self._named[tracked.name] = self._optimizers.put(optimizer, tracked)
        tracked.parameters |= parameters
        return tracked


def _is_replaced(old: TrackedOptimizer, parameters: frozenset[Parameter]) -> bool:
    """Whether a new optimizer replaces `old`. One that takes turns with it appears after its first update."""
    gone = all(parameter.variable() is None for parameter in old.parameters)
    return gone or (old.updates > 1 and (old.parameters <= parameters or parameters <= old.parameters))


def _of_kind(activations: Tensors, kind: Kind) -> list[Any]:
    return [tensor for key, tensor in activations.items() if key.slot.info.kind is kind]


def _batch_part(activations: Tensors, *kinds: Kind) -> dict[str, Callable[[], Tensors]]:
    batch = {key: tensor for key, tensor in activations.items() if key.slot.info.kind in kinds}
    return {BATCH: batch.copy} if _of_kind(batch, Kind.MODEL_INPUT) else {}


def _rows(backend: Backend, batches: Iterable[Any]) -> Any:
    """The size of the first of these batches that has one."""
    lengths = (backend.rows(batch) for batch in batches if batch is not None)
    return next((length for length in lengths if length is not None), None)


def _present(numbers: Tensors) -> Tensors:
    return {key: value for key, value in numbers.items() if value is not None}


def _reached(parameters: list[Parameter], pairs: Pairs) -> frozenset[Parameter]:
    return frozenset(key for key, (gradient, _) in zip(parameters, pairs, strict=True) if gradient is not None)


def _gradients(backend: Backend, parameters: list[Parameter], pairs: Pairs) -> Tensors:
    return _present({key: backend.tensor(gradient) for key, (gradient, _) in zip(parameters, pairs, strict=True)})


def _weights(backend: Backend, parameters: Iterable[Parameter]) -> Tensors:
    alive = ((parameter, parameter.variable()) for parameter in parameters)
    return _present({parameter: backend.read(variable) for parameter, variable in alive if variable is not None})


def _with_frozen(parameters: list[Parameter], activations: Tensors) -> list[Parameter]:
    """`parameters`, and all others of their models and of the models that ran."""
    models = dict.fromkeys(one.layer.model for one in (*parameters, *activations) if one.layer)
    return list(dict.fromkeys([*parameters, *(parameter for model in models for parameter in model.parameters)]))
