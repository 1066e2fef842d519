"""A tree of parameters as a model. Its arrays are new at every step, so it is known by its paths and its values."""

from __future__ import annotations

import re
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tensortap.core.kinds import Kind, TensorInfo
from tensortap.injector.graph.arrays import Array, sample
from tensortap.injector.graph.boundaries import TrackedOptimizer
from tensortap.injector.graph.models import LayerDescription, Models, Named
from tensortap.injector.jax.arrays import sample_places
from tensortap.injector.jax.passes import Pass
from tensortap.injector.naming import FIRST_OPTIMIZER, objective
from tensortap.injector.recording.selection import Slot

#: The names of a vector that is a bias. A number is its place in a pair of weight and bias.
_BIAS = re.compile(r"b(_\w+|\d*)|\w+_b|\d+|offset")


class TrainedModel:
    """The parameters that one loss is differentiated by. Those of a second model have its name before theirs.

    Attributes:
        shapes: Of the `parameters`, which are in the order of the forward pass.
        is_a_sum: Whether its loss is a sum over the batch.
    """

    def __init__(self, models: Models, seen: Pass, others: Sequence[TrainedModel]) -> None:
        keys = seen.keys
        shapes = seen.shapes
        number = str(len(others) + 1) if others else ""
        self.name = f"model{number}"
        self.keys = tuple(keys)
        self.shapes = shapes
        self.dtypes = [jnp.result_type(weight).name for weight in seen.weights]
        self.is_a_sum = seen.traced is not None and seen.traced.is_a_sum
        self.is_described = False
        self._prefix = f"{self.name}." if others else ""
        self._variables = [Named(key or "weights", shape) for key, shape in zip(keys, shapes, strict=True)]
        self._layers = {path: Named(path) for path in ("", *(key.rpartition(".")[0] for key in keys))}
        models.add(self._layers[""], self._describe)
        self.parameters = models.parameters(self._variables)
        for one in self.parameters:
            is_bias = len(one.shape) <= 1 and _BIAS.fullmatch(one.name.rpartition(".")[2])
            one.weight = one.slot(one.name, Kind.BIAS) if is_bias else one.weight
        self.optimizer = TrackedOptimizer(FIRST_OPTIMIZER + number, frozenset(self.parameters))
        losses: list[TensorInfo] = [other.loss.info for other in others]
        self.loss: Slot = models.slot(objective("loss", losses, models.next_place(), self.optimizer.name, "loss"))
        self._given: list[weakref.ref[Any]] = []
        self._returned: list[weakref.ref[Any]] = []
        self._places = sample_places(shapes)
        self._first: Array | None = None
        self._has_moved: Array = np.zeros(0, bool)
        #: The tensors that would show a reset, by their places, with their first samples.
        self._telling: list[tuple[int, Array]] = []

    def _describe(self, top: Named) -> Iterator[LayerDescription]:
        for path, layer in self._layers.items():
            own = {self._prefix + one.name: [one] for one in self._variables if one.name.rpartition(".")[0] == path}
            yield LayerDescription(path, layer, "" if path else "model", own)

    def note_arrays(self, given: Sequence[Any], returned: Sequence[Any]) -> None:
        self._given = _references(given)
        self._returned = _references(returned)

    def was_given(self, weights: Sequence[Any]) -> bool:
        """Whether these are the very arrays of its last pass, so that no update has come between."""
        return len(self._given) == len(weights) and all(ref() is x for ref, x in zip(self._given, weights, strict=True))

    def has_returned(self, weights: Sequence[Any]) -> bool:
        return any(ref() is x for ref, x in zip(self._returned, weights, strict=False))

    @property
    def is_held(self) -> bool:
        """Whether the script has kept the result of its last step."""
        return any(ref() is not None for ref in self._returned)

    def split(self, samples: Array) -> list[Array]:
        """The sample of each parameter, from those of `Measured`."""
        return [samples[place].astype(np.float64) for place in self._places]

    def note_samples(self, samples: Array) -> None:
        if self._first is None:
            self._first = samples
            self._has_moved = np.zeros(samples.shape, bool)
        self._has_moved |= samples != self._first

    def is_reset_in(self, weights: Sequence[Any]) -> bool:
        """Whether these are a fresh model's: all the tensors that began as constants are so again, or all tensors are.

        Biases begin as zeros whatever the seed. As a rule only the smallest tensor is read.
        """
        if self._first is None:
            return False
        if not self._telling:
            moved = [one for one, place in enumerate(self._places) if self._has_moved[place].any()]
            first = self.split(self._first)
            constant = [one for one in moved if first[one].size > 1 and np.ptp(first[one]) == 0]
            self._telling = [(one, first[one]) for one in sorted(constant or moved, key=lambda x: np.size(weights[x]))]
        is_reset = all(np.array_equal(values, sample(np.asarray(weights[one]))) for one, values in self._telling)
        return is_reset and bool(self._telling)


def _references(arrays: Sequence[Any]) -> list[weakref.ref[Any]]:
    """Only JAX's own arrays cannot change in place."""
    return [weakref.ref(x) for x in arrays if isinstance(x, jax.Array)]
