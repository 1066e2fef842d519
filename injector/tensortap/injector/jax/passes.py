"""One backward pass as it is recorded, whether it ran in a jitted function or eagerly."""

from __future__ import annotations

import functools
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tensortap.injector.graph.arrays import Array
from tensortap.injector.jax.arrays import Measured, any_deleted, copies
from tensortap.injector.jax.marks import Optimizer, Shapes
from tensortap.injector.jax.program import TracedPass
from tensortap.injector.recording.readings import Step


@dataclass(eq=False)
class Pass:
    """The arrays of a pass. Those that are too large to keep, or that the step has overwritten, are left out.

    Attributes:
        weights: As they were before the pass.
        inputs: The arguments of the `traced` pass that are at hand, by their numbers.
        numbers: The `loss`, the running `total` that is to be subtracted from it, and the learning `rate`.
        measured: It may still be on its way from the device.
        losses: Of each of the `steps`, if there are several.
        began: When the call was made.
        samples: If its update is to be measured, a sample of each weight and of its gradient.
        record: The TRAIN step that it is part of.
        is_repeat: Whether the model's pass before it had the very same weights.
        earlier: The number of passes at the same weights that came before it.
    """

    keys: tuple[str, ...]
    shapes: Shapes
    weights: Sequence[Any]
    traced: TracedPass | None = None
    inputs: Mapping[int, Any] = field(default_factory=dict)
    gradients: Sequence[Any] = ()
    numbers: dict[str, Any] = field(default_factory=dict)
    optimizer: Optimizer | None = None
    measured: Measured = field(init=False)
    losses: Any = None
    began: float = field(default_factory=time.time)
    samples: Sequence[tuple[Array, Array | None]] = ()
    record: Step = field(init=False)
    is_repeat: bool = False
    earlier: int = 0

    @property
    def step(self) -> int:
        return self.record.number

    @property
    def updates(self) -> bool:
        """Whether the function that made the pass also returned the new weights."""
        return self.traced is not None and self.traced.updates

    @property
    def steps(self) -> int:
        """The updates that the call made. With several, the pass is that of the first."""
        return self.traced.steps if self.traced else 1

    @property
    def batch(self) -> list[Any]:
        return [self.inputs[value] for value in self.traced.batch if value in self.inputs] if self.traced else []

    @property
    def rows(self) -> int:
        """The size of the batch, or 0 if that is unknown."""
        traced = self.traced
        return traced.flow.shape(traced.batch[0])[0] if traced and traced.batch and not traced.is_enclosed else 0

    @property
    def can_replay(self) -> bool:
        traced = self.traced
        return traced is not None and not traced.replay.obstacle and all(x in self.inputs for x in traced.inputs)

    @property
    def is_spent(self) -> bool:
        """Whether the script has since donated these arrays to another function."""
        return any_deleted([*self.weights, *self.gradients, *self.inputs.values()])

    def measure(self, weights: Sequence[Any]) -> None:
        """Starts to compute the few numbers of every step. `weights` are as they are after the call."""
        if self.steps > 1:
            (self.losses,) = copies([self.numbers.pop("loss")])
        self.measured = Measured(self.numbers, weights, self.gradients)
        self.numbers = {}

    def each_loss(self) -> list[float]:
        """The loss of each of the `steps`, or none if it is unknown."""
        if self.losses is not None:
            return list(map(float, np.asarray(self.losses, np.float64).reshape(self.steps, -1).mean(1)))
        return [] if (loss := self.measured.loss) is None else [loss]

    @functools.cached_property
    def loss(self) -> float | None:
        return next(iter(self.each_loss()), None)

    @property
    def has_finite_weights(self) -> bool:
        """They are the new ones if it `updates`. Those that a scan returns are of a later step."""
        return self.steps > 1 or self.measured.has_finite_weights

    def let_go(self) -> None:
        self.weights = self.gradients = ()
        self.inputs = {}
