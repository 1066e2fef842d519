"""Every private name of JAX that the adapter uses."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import jax
from jax._src import api, core, pjit, stages
from jax._src.interpreters import batching, partial_eval

from tensortap.injector.patches import patch

Function = Callable[..., Any]
is_top_level: Callable[[], bool] = core.trace_state_clean


def patch_gradients(undo: ExitStack, wrap: Callable[[Function], Function]) -> None:
    """`jax.grad` calls the `value_and_grad` of its own module."""
    patch(undo, api, "value_and_grad", wrap)
    patch(undo, jax, "value_and_grad", wrap)


def patch_jitted_calls(undo: ExitStack, wrap: Callable[[Function], Function]) -> None:
    """Wraps what runs a jitted function once it is traced. JAX comes here until a call has given it an executable."""
    if hasattr(pjit, "_run_python_pjit"):
        patch(undo, pjit, "_run_python_pjit", wrap)
    else:
        patch(undo, pjit, "_python_pjit_helper", functools.partial(_tracing_first, wrap))
    _forget_executables()
    undo.callback(_forget_executables)


def _tracing_first(wrap: Callable[[Function], Function], original: Function) -> Function:
    """An older JAX traces and runs in one function, which then finds the trace in its cache."""

    def run_jitted(function: Function, options: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not is_top_level():
            return original(function, options, *args, **kwargs)
        traced, inputs = pjit._infer_params(function, options, args, kwargs)
        run = wrap(lambda *_: original(function, options, *args, **kwargs))
        return run(traced, inputs, function, args, kwargs)

    return run_jitted


def _forget_executables() -> None:
    """Sends each function's next call through Python. Nothing is traced or compiled again."""
    pjit._cpp_pjit_cache_fun_only.clear()
    pjit._cpp_pjit_cache_explicit_attributes.clear()


class JittedCall:
    """A call of a jitted function that has been traced, and is about to run. `inputs` are those of the jaxpr."""

    def __init__(self, original: Function, arguments: Sequence[Any]) -> None:
        self._original = original
        self._arguments = arguments
        self._traced, self.inputs, self.function, self.args, self.kwargs = arguments
        self.jaxpr = self._traced.params["jaxpr"]
        self.donated: Sequence[bool] = self._traced.params["donated_invars"]
        self.names: Sequence[str] = self._traced.arg_names

    def run(self, is_first: bool) -> tuple[Any, Sequence[Any]]:
        """Runs the script's own executable. Gives a result for JAX that makes it come here again, and the outputs."""
        traced = self._traced
        is_checked = jax.config.jax_debug_nans or jax.config.jax_debug_infs or jax.config.jax_debug_key_reuse
        if not (is_first or is_checked or self.jaxpr.jaxpr.is_high):
            try:  # this is several times faster
                outputs = pjit._pjit_call_impl(*self.inputs, **traced.params)
            except stages.DeviceAssignmentMismatchError:
                pass  # nothing has run, and the original explains it
            else:
                result = jax.tree.unflatten(traced.out_tree, outputs)
                return (result, outputs, traced.out_tree, self.inputs, self.jaxpr, None, None, []), outputs
        ran = self._original(*self._arguments)
        return (*ran[:5], None, *ran[6:]), ran[1]


def unbatched(value: Any) -> Any:
    """The whole of a value that `vmap` maps over."""
    while isinstance(value, batching.BatchTracer):
        value = value.val
    return value


def variable_of(value: Any) -> Any:
    """The variable or literal that stands for a value in the jaxpr being traced. None if there is none."""
    value = unbatched(value)
    return value.val if isinstance(value, partial_eval.DynamicJaxprTracer) else None


def apply(equation: Any, inputs: Sequence[Any]) -> Sequence[Any]:
    """The outputs of one equation of a jaxpr."""
    parameters = equation.primitive.get_bind_params(equation.params)
    functions, parameters = parameters if isinstance(parameters, tuple) else ((), parameters)
    with equation.ctx.manager:
        outputs = equation.primitive.bind(*functions, *inputs, **parameters)
    return outputs if equation.primitive.multiple_results else [outputs]  # type: ignore[no-any-return]
