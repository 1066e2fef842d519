"""The optimizers in the process, and which parameters each one holds."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim import Optimizer

from tensortap.core.format.events.base import OptimizerEvent
from tensortap.core.modes import ModeKeys
from tensortap.injector import naming
from tensortap.injector.recording.recorder import Recorder
from tensortap.injector.recording.selection import Slot
from tensortap.injector.torch import private
from tensortap.injector.torch.model.models import Model, Models, Parameter


def held_by(optimizer: Optimizer) -> list[torch.Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


class TrackedOptimizer:
    """An optimizer and its parameters. The one with no name has those that no optimizer holds.

    An optimizer that takes over from another takes its name, so that the losses and learning rates keep theirs.
    """

    def __init__(self, name: str, optimizer: Optimizer | None, first_seen: int = 0) -> None:
        self.name = name
        self._optimizer = None if optimizer is None else weakref.ref(optimizer)
        self.parameters: list[Parameter] = []
        self.groups = self.updates = 0
        self.first_seen = first_seen
        self.has_float16 = False
        #: The last TRAIN step at which it was used; None before the first.
        self.last_step: int | None = None
        #: The version of its last gradient as the last backward pass left it; -1 if that is not the step's true one.
        self.gradient_version = -1
        #: Whether this worker has only pieces of the gradients.
        self.is_sharded = False
        #: The sum of the squares of its gradients, unscaled, from its last backward pass until its update.
        self.squared_norm: float | None = None
        self.rates: list[Slot] = []

    @property
    def optimizer(self) -> Optimizer | None:
        return self._optimizer() if self._optimizer else None


class Optimizers:
    """The tracked optimizers. The patch of `Optimizer.__init__` adds each new one to `created`."""

    def __init__(self, recorder: Recorder, created: list[weakref.ref[Optimizer]]) -> None:
        self._recorder = recorder
        self._created = created
        self.models = Models(recorder, self._trained)
        self.unheld = TrackedOptimizer("", None)
        self.held: list[TrackedOptimizer] = []
        self._retired: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._loose: dict[int, Parameter] = {}
        self._version = -1

    def of(self, optimizer: Optimizer) -> TrackedOptimizer:
        self.keep_current()
        for tracked in self.held:
            if tracked.optimizer is optimizer:
                break
        else:
            tracked = self._add(optimizer, taking_over=True)
        if tracked.groups != len(optimizer.param_groups):
            self.refresh()
        return tracked

    def keep_current(self) -> None:
        if self._created or self._version != self.models.version:
            self.refresh()

    def parameters(self) -> list[Parameter]:
        return list(
            dict.fromkeys(parameter for tracked in (*self.held, self.unheld) for parameter in tracked.parameters)
        )

    def with_frozen(self, tracked: TrackedOptimizer, called: set[Model]) -> list[Parameter]:
        """An optimizer's parameters, and those that none holds in its models or in the ones called with them."""
        if not self.unheld.parameters:
            return tracked.parameters
        models = called | {parameter.layer.model for parameter in tracked.parameters if parameter.layer}
        return tracked.parameters + [p for p in self.unheld.parameters if p.layer and p.layer.model in models]

    def has_anything(self) -> bool:
        return bool(self.held or self._created or self.models.live)

    def are_loose(self, tensors: Iterable[torch.Tensor]) -> bool:
        return any(id(tensor) in self._loose for tensor in tensors)

    def adopt(self, tensors: Iterable[torch.Tensor]) -> None:
        """Takes in tensors that get gradients, for a script with no optimizer and perhaps no module."""
        tensors = list(tensors)
        self._loose = {}
        self.models.find(tensors)
        known = {id(parameter.tensor) for model in self.models.live for parameter in model.parameters}
        for tensor in tensors:
            if id(tensor) not in known:
                self._loose_parameter(tensor)
        self.refresh()

    def refresh(self) -> None:
        self.models.refresh()
        self.held = [
            tracked for tracked in self.held if tracked.optimizer is not None and not self._outlived_its_model(tracked)
        ]
        while self._created:
            optimizer = self._created.pop(0)()
            if optimizer is not None and all(tracked.optimizer is not optimizer for tracked in self.held):
                self._add(optimizer, taking_over=False)
        for tracked in self.held:
            if (optimizer := tracked.optimizer) is not None and tracked.groups != len(optimizer.param_groups):
                tracked.groups = len(optimizer.param_groups)
                self.models.find(held_by(optimizer))
        rest = {id(p.tensor): p for model in self.models.live for p in model.parameters}
        owned = dict(rest)
        for tracked in self.held:
            tensors = held_by(optimizer) if (optimizer := tracked.optimizer) is not None else []
            parameters = [owned.get(id(tensor)) or self._loose_parameter(tensor) for tensor in tensors]
            tracked.parameters = tracked.parameters if parameters == tracked.parameters else parameters
            tracked.has_float16 = any(tensor.dtype is torch.float16 for tensor in tensors)
            tracked.is_sharded = any(private.is_dtensor(x) or private.is_flattened_by_fsdp(x) for x in tensors)
            for parameter in tracked.parameters:
                parameter.optimizer = tracked.name
                rest.pop(id(parameter.tensor), None)
        self.unheld.parameters = [*rest.values(), *(p for p in self._loose.values() if not p.optimizer)]
        for parameter in rest.values():
            parameter.optimizer = ""
        self._version = self.models.version

    def learning_rates(self, tracked: TrackedOptimizer) -> list[Slot]:
        while len(tracked.rates) < tracked.groups:
            tracked.rates.append(self.models.slot(naming.learning_rate(tracked.name, len(tracked.rates))))
        return tracked.rates

    def describe(self, tracked: TrackedOptimizer, optimizer: Optimizer, step: int) -> None:
        groups = [{k: v for k, v in group.items() if _is_setting(k, v)} for group in optimizer.param_groups]
        self._recorder.note(
            OptimizerEvent(
                step=step,
                name=tracked.name,
                kind=type(optimizer).__name__,
                groups=groups,
                earlier_updates=_updates_made(optimizer),
                parameters=[parameter.name for parameter in tracked.parameters],
            ),
            f"{tracked.name} {step}",
        )
        for model in dict.fromkeys(parameter.layer.model for parameter in tracked.parameters if parameter.layer):
            self.models.note_counts(model)

    def _add(self, optimizer: Optimizer, taking_over: bool) -> TrackedOptimizer:
        """Begins to track an optimizer.

        A new optimizer for parameters that already have one is tracked only when it first steps.

        Until then it may be a spare, or the inner half of a wrapper such as Lookahead.
        """
        ids = set(map(id, held_by(optimizer)))
        rivals = [tracked for tracked in self.held if (old := tracked.optimizer) and ids & set(map(id, held_by(old)))]
        tracked = TrackedOptimizer("", optimizer, self._recorder.steps_begun(ModeKeys.TRAIN))
        if rivals and not taking_over:
            return tracked
        # Two optimizers that share parameters and take turns, as in InfoGAN, are each tracked.
        replaced = rivals if len(rivals) == 1 and optimizer not in self._retired else []
        self._retired.update(filter(None, (old.optimizer for old in replaced)))
        self.held = [old for old in self.held if old not in replaced]
        tracked.name = naming.numbered(naming.FIRST_OPTIMIZER, (other.name for other in self.held))
        self.held.append(tracked)
        weakref.finalize(optimizer, self._release, tracked).atexit = False
        return tracked

    @staticmethod
    def _outlived_its_model(tracked: TrackedOptimizer) -> bool:
        return (
            tracked.last_step is not None
            and bool(tracked.parameters)
            and all(
                parameter.layer is not None and parameter.layer.model.top() is None for parameter in tracked.parameters
            )
        )

    def _release(self, tracked: TrackedOptimizer) -> None:
        gone = {id(parameter.tensor) for parameter in tracked.parameters}
        self._loose = {key: parameter for key, parameter in self._loose.copy().items() if key not in gone}
        tracked.parameters = []
        self._version = -1

    def _loose_parameter(self, tensor: torch.Tensor) -> Parameter:
        if id(tensor) not in self._loose:
            taken = {parameter.name for parameter in self._loose.values()}
            name = next(name for n in range(len(taken) + 1) if (name := f"parameter_{n}") not in taken)
            self._loose[id(tensor)] = Parameter(tensor, name, None, self.models)
        return self._loose[id(tensor)]

    def _trained(self) -> set[int]:
        optimizers = [tracked.optimizer for tracked in self.held] + [reference() for reference in self._created]
        return {id(tensor) for optimizer in optimizers if optimizer is not None for tensor in held_by(optimizer)}


def _updates_made(optimizer: Optimizer) -> int:
    """The optimizer's own count of its updates, which a checkpoint restores. SGD keeps none."""
    counts = [state.get("step") for state in optimizer.state.values() if isinstance(state, dict)]
    plain = [count.item() if type(count) is torch.Tensor and not count.ndim else count for count in counts]
    return max((int(count) for count in plain if isinstance(count, int | float) and math.isfinite(count)), default=0)


def _is_setting(key: str, value: Any) -> bool:
    values = value if isinstance(value, tuple | list) else [value]
    return not key.startswith("param") and all(isinstance(item, int | float | str) for item in values)
