"""Every private name of JAX that the adapter uses."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import jax
from jax._src import api, config, core, pjit, stages
from jax._src.interpreters import batching, partial_eval, pxla

from tensortap.injector.patches import patch

Function = Callable[..., Any]
is_top_level: Callable[[], bool] = core.trace_state_clean
#: A later version's calls take only JAX's own path, which is slower.
_NEWEST_TRIED = (0, 12, 2)
_EXECUTABLE = pxla.MeshExecutable
_CHECKS = (
    config.debug_nans,
    config.debug_infs,
    config.debug_key_reuse,
    config.no_tracing,
    config.transfer_guard_host_to_device,
    config.transfer_guard_device_to_device,
    config.transfer_guard_device_to_host,
)


def has_checks_on() -> bool:
    """Whether the script has asked JAX to check its calls."""
    return any(check.value not in (None, False, "allow") for check in _CHECKS)


def patch_gradients(undo: ExitStack, wrap: Callable[[Function], Function]) -> None:
    """`jax.grad` calls the `value_and_grad` of its own module."""
    original = jax.value_and_grad
    patch(undo, api, "value_and_grad", wrap)
    patch(undo, jax, "value_and_grad", wrap)
    main = sys.modules["__main__"]  # a notebook may have imported it by name before `record()`
    for name in [name for name, value in vars(main).items() if value is original]:
        patch(undo, main, name, wrap)


def patch_jitted_calls(undo: ExitStack, wrap: Callable[[Function], Function]) -> None:
    """Wraps what runs a jitted function once it is traced. JAX comes here until a call has given it an executable."""
    if hasattr(pjit, "_run_python_pjit"):
        patch(undo, pjit, "_run_python_pjit", wrap)
    else:
        patch(undo, pjit, "_python_pjit_helper", functools.partial(_tracing_first, wrap))
    patch(undo, config, "no_tracing", _NoTracing)
    _forget_executables()
    undo.callback(_forget_executables)


class _NoTracing:
    """Stands for `jax.no_tracing`, which would take each watched call for a new trace. It still refuses real ones."""

    def __init__(self, original: Any) -> None:
        self._original = original

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __call__(self, *args: Any) -> Any:
        return self._original(*args)

    @property
    def value(self) -> bool:
        return bool(self._original.value) and sys._getframe(1).f_code.co_name != "cache_miss"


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

    def __init__(self, original: Function, arguments: Sequence[Any], options: Mapping[str, Any]) -> None:
        if options:
            raise TypeError(f"A jitted call of JAX {jax.__version__} has arguments of an unknown form.")
        self._original = original
        self._arguments = arguments
        self._traced, self.inputs, self.function, self.args, self.kwargs = arguments
        self.jaxpr = self._traced.params["jaxpr"]
        self.donated: Sequence[bool] = self._traced.params["donated_invars"]
        self.donates = any(self.donated)
        self.names: Sequence[str] = self._traced.arg_names
        is_tried = jax.__version_info__ <= _NEWEST_TRIED
        self._may_hurry = is_tried and not (has_checks_on() or self.jaxpr.jaxpr.is_high)

    def run(self, is_first: bool) -> Any:
        """Runs the script's own executable, and gives what JAX expects."""
        traced = self._traced
        if self._may_hurry and not is_first:
            try:  # this is several times faster
                outputs = pjit._pjit_call_impl(*self.inputs, **traced.params)
            except stages.DeviceAssignmentMismatchError:
                pass  # nothing has run, and the original explains it
            else:
                result = jax.tree.unflatten(traced.out_tree, outputs)
                return result, outputs, traced.out_tree, self.inputs, self.jaxpr, None, None, []
        return self._original(*self._arguments)

    def take_apart(self, ran: Any) -> tuple[Any, Sequence[Any]]:
        """From what `run` gave: the same without its executable, so that JAX comes here again, and the outputs."""
        if type(ran) is not tuple or len(ran[1]) != len(self.jaxpr.jaxpr.outvars):
            raise TypeError(f"A jitted call of JAX {jax.__version__} has a result of an unknown form.")
        return tuple(None if isinstance(part, _EXECUTABLE) else part for part in ran), ran[1]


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
    return outputs if equation.primitive.multiple_results else [outputs]
