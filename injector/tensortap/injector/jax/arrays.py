"""The few small computations that read a step's arrays. None of them waits for the device, but `on_host`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise, starmap
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from tensortap.injector.graph.arrays import sampled
from tensortap.injector.graph.summaries import Summary, is_worth_summarizing, reduced, three_axes

#: Up to this many elements cost next to nothing to copy or to check at every step.
SMALL = 1 << 18
_Function = TypeVar("_Function")
_jit: Callable[[_Function], _Function] = jax.jit


@_jit
def measure(numbers: dict[str, Any], weights: Sequence[Any], gradients: Sequence[Any]) -> dict[str, Any]:
    """Copies of the numbers, `samples` of the weights, and whether those and the gradients are finite.

    Large tensors are checked on their samples. A NaN spreads far within a step.
    """
    measured = {name: jnp.mean(_widened(number)) for name, number in numbers.items()}
    for name, tensors in (("weights", weights), ("gradients", gradients)):
        if tensors:
            samples = jnp.concatenate([_sample(tensor) for tensor in tensors])
            checked = tensors if sum(tensor.size for tensor in tensors) <= SMALL else [samples]
            measured[f"finite_{name}"] = jnp.stack([jnp.isfinite(tensor).all() for tensor in checked]).all()
            measured.setdefault("samples", samples)
    return measured


@_jit
def copies(arrays: Sequence[Any]) -> list[Any]:
    return [jnp.copy(array) for array in arrays]


def sample_places(shapes: Sequence[Sequence[int]]) -> list[slice]:
    """Where the sample of each tensor is among those that `measure` has joined."""
    sizes = (len(sampled(range(size), size)) for size in map(math.prod, shapes))
    return list(starmap(slice, pairwise(accumulate(sizes, initial=0))))


def on_host(tensors: Sequence[Any], may_summarize: bool) -> list[Any]:
    """NumPy arrays, which may share memory with the tensors. An accelerator gives statistics, if those will do."""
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
