"""The few small computations that read a step's arrays. Only reading their results waits for the device."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate, pairwise, starmap
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from tensortap.injector.graph.arrays import Array, sampled
from tensortap.injector.graph.summaries import Summary, is_worth_summarizing, reduced, three_axes

#: Up to this many elements cost next to nothing to copy or to check at every step.
SMALL = 1 << 18
_Function = TypeVar("_Function")
_jit: Callable[[_Function], _Function] = jax.jit


class Measured:
    """Copies of a step's numbers, samples of its weights, and whether those and its gradients are finite.

    They come from the device as one array, since each transfer has a cost of its own.
    """

    def __init__(self, numbers: Mapping[str, Any], weights: Sequence[Any] = (), gradients: Sequence[Any] = ()) -> None:
        self._names = list(numbers)
        self._joined = _measure(list(numbers.values()), list(weights), list(gradients))

    def is_ready(self) -> bool:
        return bool(self._joined.is_ready())

    @functools.cached_property
    def _values(self) -> Array:
        return np.asarray(self._joined)

    def number(self, name: str) -> float | None:
        return float(self._values[2 + self._names.index(name)]) if name in self._names else None

    @property
    def has_finite_weights(self) -> bool:
        return bool(self._values[0])

    @property
    def has_finite_gradients(self) -> bool:
        return bool(self._values[1])

    @property
    def samples(self) -> Array:
        return self._values[2 + len(self._names) :]

    @property
    def loss(self) -> float | None:
        """The number `loss`, less the running `total` that it was added to."""
        loss = self.number("loss")
        return None if loss is None else loss - (self.number("total") or 0.0)


@_jit
def _measure(numbers: Sequence[Any], weights: Sequence[Any], gradients: Sequence[Any]) -> Any:
    first = [_are_finite(weights), _are_finite(gradients), *(jnp.mean(_widened(number)) for number in numbers)]
    parts = [*(one.reshape(1) for one in first), *map(_sample, weights)]
    dtype = jnp.float64 if any(part.dtype == np.float64 for part in parts) else jnp.float32
    return jnp.concatenate([part.astype(dtype) for part in parts])


def _are_finite(tensors: Sequence[Any]) -> Any:
    """Large tensors are checked on their samples. A NaN spreads far within a step."""
    if sum(tensor.size for tensor in tensors) > SMALL:
        tensors = [jnp.concatenate(list(map(_sample, tensors)))]
    return jnp.array([jnp.isfinite(tensor).all() for tensor in tensors], bool).all()


@_jit
def copies(arrays: Sequence[Any]) -> list[Any]:
    return [jnp.copy(array) for array in arrays]


def sample_places(shapes: Sequence[Sequence[int]]) -> list[slice]:
    """Where the sample of each tensor is among those of `Measured`."""
    sizes = (len(sampled(range(size), size)) for size in map(math.prod, shapes))
    return list(starmap(slice, pairwise(accumulate(sizes, initial=0))))


def on_host(tensors: Sequence[Any], may_summarize: bool) -> list[Any]:
    """NumPy arrays, which may share memory with the tensors. An accelerator gives statistics, if those will do.

    JAX does not donate a buffer while such an array is alive.
    """
    if may_summarize and not _is_on_host():
        tensors = _summaries(tensors)
    return list(jax.tree.map(np.asarray, jax.device_get(list(tensors))))


def any_deleted(arrays: Iterable[Any]) -> bool:
    return any(hasattr(array, "is_deleted") and array.is_deleted() for array in arrays)


def _is_on_host() -> bool:
    return bool(jax.default_backend() == "cpu")


@_jit
def _summaries(tensors: Sequence[Any]) -> list[Any]:
    return [_summary(x) if x.ndim and is_worth_summarizing(x.dtype.name, x.size) else x for x in tensors]


def _summary(tensor: Any) -> Summary:
    if (whole := _replicated(tensor)) is not None:
        tensor = jax.sharding.reshard(tensor, whole)
    numbers, counts = reduced(jnp, tensor.astype(jnp.float32).reshape(three_axes(tensor.shape, -1)))
    return Summary(numbers, counts, jnp.array(tensor.shape), _sample(tensor).astype(tensor.dtype))


def _sample(tensor: Any) -> Any:
    places = sampled(range(tensor.size), tensor.size)
    if (whole := _replicated(tensor)) is not None:
        return _widened(tensor.at[np.unravel_index(np.array(places), tensor.shape)].get(out_sharding=whole))
    return _widened(jax.lax.slice(tensor.reshape(-1), [0], [min(places.stop, tensor.size)], [places.step]))


def _replicated(tensor: Any) -> Any:
    """The sharding that puts a whole tensor on each device, if it is split over explicit axes, which bar a reshape."""
    sharding = jax.typeof(tensor).sharding
    return jax.NamedSharding(sharding.mesh, jax.P()) if any(axis is not None for axis in sharding.spec) else None


def _widened(tensor: Any) -> Any:
    return tensor if tensor.dtype == np.float64 else tensor.astype(jnp.float32)
