"""Notes what the script differentiates, and with which optimizer. Nothing is added to the jaxpr being traced.

A jaxpr stays in JAX's cache from one `record()` to the next, so its marks belong to the process and not to a session.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tensortap.injector.jax import private
from tensortap.injector.jax.private import Function
from tensortap.injector.patches import patch
from tensortap.injector.profiling.frames import outwards

Shapes = tuple[tuple[int, ...], ...]
_MOST_MARKS = 256


class Differentiated(NamedTuple):
    """A call of `jax.grad` or `jax.value_and_grad`. It holds arrays, or in a trace the variables that stand for them.

    `keys` are the parameters' paths. A bare array has an empty one.
    """

    keys: tuple[str, ...]
    parameters: Sequence[Any]
    loss: Any
    gradients: Sequence[Any]


class Optimizer(NamedTuple):
    """An update by optax of parameters of these `shapes`. `rate` is a number, an array or a variable of a jaxpr."""

    kind: str
    shapes: Shapes
    rate: Any


class _Thread(threading.local):
    is_differentiating = False


#: By the identity of the variable of the loss.
traced: OrderedDict[int, Differentiated] = OrderedDict()
#: The latest updates, traced or not.
optimizers: deque[Optimizer] = deque(maxlen=8)
#: The session that is recording is told of each call, with a function that describes it.
listeners: list[Callable[[Callable[[], Differentiated]], None]] = []
_thread = _Thread()


def is_under_keras() -> bool:
    """Keras's adapter records the steps that Keras runs."""
    return any(frame.f_globals.get("__name__", "").startswith("keras.") for frame in outwards(sys._getframe()))


def remember(seen: Differentiated) -> None:
    """Keeps a call that is being traced."""
    parameters = list(map(private.variable_of, seen.parameters))
    gradients = list(map(private.variable_of, seen.gradients))
    loss = private.variable_of(seen.loss)
    traced[id(loss)] = Differentiated(seen.keys, parameters, loss, gradients)
    if len(traced) > _MOST_MARKS:
        traced.popitem(last=False)


def marking(original: Function) -> Function:
    """Wraps `value_and_grad`. A gradient that is taken inside a loss function is only a part of that loss."""

    @functools.wraps(original)
    def value_and_grad(fun: Function, argnums: Any = 0, has_aux: bool = False, *more: Any, **options: Any) -> Any:
        differentiated = original(fun, argnums, has_aux, *more, **options)

        @functools.wraps(differentiated)
        def run(*args: Any, **kwargs: Any) -> Any:
            if _thread.is_differentiating or not listeners:
                return differentiated(*args, **kwargs)
            _thread.is_differentiating = True
            try:
                value, gradients = differentiated(*args, **kwargs)
            finally:
                _thread.is_differentiating = False
            if listeners and not is_under_keras():
                listeners[-1](lambda: _describe(args, argnums, value[0] if has_aux else value, gradients))
            return value, gradients

        return run

    return value_and_grad


def _describe(args: Sequence[Any], argnums: Any, loss: Any, gradients: Any) -> Differentiated:
    chosen = [args[number] for number in argnums] if isinstance(argnums, Sequence) else args[argnums]
    leaves = zip(jax.tree.leaves_with_path(gradients), jax.tree.leaves(chosen), strict=True)
    kept = [(path, one, gradient) for (path, gradient), one in leaves if jnp.issubdtype(gradient.dtype, jnp.floating)]
    paths = [jax.tree_util.keystr(path, simple=True, separator="\0").split("\0") for path, _, _ in kept]
    while paths and all(len(path) > 1 and path[0] == paths[0][0] in ("0", "params", "states") for path in paths):
        paths = [path[1:] for path in paths]
    if all(len(path) > 1 and path[-1] in ("value", "raw_value") for path in paths):  # the boxes of Flax NNX
        paths = [path[:-1] for path in paths]
    return Differentiated(tuple(map(".".join, paths)), [one[1] for one in kept], loss, [one[2] for one in kept])


def patch_optax(undo: ExitStack) -> None:
    """Each of optax's optimizers ends in `scale_by_learning_rate`."""
    for module in ("optax", "optax._src.transform"):
        patch(undo, sys.modules[module], "scale_by_learning_rate", _noting_rates)


def _noting_rates(original: Function) -> Function:
    @functools.wraps(original)
    def scale_by_learning_rate(learning_rate: Any = None, *more: Any, **options: Any) -> Any:
        caller = sys._getframe(1)
        kind = caller.f_code.co_name if caller.f_globals.get("__name__", "").startswith("optax.") else ""
        scheduled = []

        def schedule(count: Any) -> Any:
            scheduled.append(learning_rate(count))
            return scheduled[-1]

        made = original(schedule if callable(learning_rate) else learning_rate, *more, **options)

        def update(*args: Any, **kwargs: Any) -> Any:
            updates, state = made.update(*args, **kwargs)
            rate = scheduled.pop() if scheduled else learning_rate
            with suppress(AttributeError):  # the leaves are not arrays
                shapes = tuple(leaf.shape for leaf in jax.tree.leaves(updates))
                is_traced = isinstance(rate, jax.core.Tracer)
                optimizers.append(Optimizer(kind, shapes, private.variable_of(rate) if is_traced else rate))
            return updates, state

        return made._replace(update=update)

    return scale_by_learning_rate
