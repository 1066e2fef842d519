"""What the profiler needs of TensorFlow: retraced functions, tensors' memory, and its own profiler."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from typing import Any

import tensorflow as tf

from tensortap.core.stacks import Frame
from tensortap.injector.patches import patch
from tensortap.injector.profiling.frames import outwards
from tensortap.injector.profiling.framework import Block, Compiled, Framework
from tensortap.injector.profiling.profiler import Profiler
from tensortap.injector.session import Session
from tensortap.injector.signal_handlers import reraise_if_from_handler
from tensortap.injector.tensorflow.backend import rank_and_size

Function = Callable[..., Any]
_TRACING = "tensorflow.python.eager.polymorphic_function.tracing_compilation"
_TRACE = "_create_concrete_function"


class TensorFlowProfiling(Framework):
    def __init__(self, session: Session, undo: ExitStack) -> None:
        self._profiler = profiler = Profiler.of(session, undo)
        profiler.framework = self
        self._compiled: dict[object, Compiled] = {}
        self._signatures: dict[object, dict[str, str]] = {}
        self._is_profiling = False
        if profiler.is_on and hasattr(tracing := sys.modules.get(_TRACING), _TRACE):
            patch(undo, tracing, _TRACE, self._counting)
            patch(undo, tf.profiler.experimental, "start", self._giving_way)

    def _counting(self, original: Function) -> Function:
        @functools.wraps(original)
        def trace(function_type: Any, context: Any, graph: Any, options: Any) -> Any:
            try:
                self._count(function_type, options.python_function)
            except Exception as error:
                reraise_if_from_handler(error)
            return original(function_type, context, graph, options)

        return trace

    def _count(self, function_type: Any, function: Any) -> None:
        """A function that is traced as a part of another is not counted, nor is one that a data set maps."""
        code = inspect.unwrap(getattr(function, "__func__", function)).__code__
        callers = [frame.f_code for frame in outwards(sys._getframe(2))]
        is_inner = any(one.co_name == _TRACE or "/data/ops/" in one.co_filename for one in callers)
        is_own = Frame(code.co_filename, 0, "").origin == "script"
        if is_inner or not (is_own or "trainer" in code.co_filename):
            return
        key = code if is_own else (code, id(function))  # Keras makes each model's functions from the same code
        self._profiler.framework = self
        signature = {name: str(one.type_constraint) for name, one in function_type.parameters.items()}
        earlier = self._signatures.get(key, signature)
        changes = [
            f"{name} was {earlier.get(name)} and is {now}"
            for name, now in signature.items()
            if now != earlier.get(name)
        ]
        reason = changes[0] if changes else "its arguments are alike, so the tf.function itself is made anew"
        times = self._compiled[key].times if key in self._compiled else 0
        self._signatures[key] = signature
        self._compiled[key] = Compiled("tf.function", code, times + 1, reason)

    def _giving_way(self, original: Function) -> Function:
        """Only one profiler can run, so ours ends when the script's begins."""

        @functools.wraps(original)
        def start(*args: Any, **kwargs: Any) -> Any:
            self._stop_own_profiler()
            return original(*args, **kwargs)

        return start

    def rank_and_size(self) -> tuple[int, int]:
        return rank_and_size()

    def blocks_of(self, value: Any) -> Iterator[Block] | None:
        if not issubclass(type(value), tf.Tensor | tf.Variable):
            return None
        is_real = not tf.is_symbolic_tensor(value) and value.dtype.is_numeric
        return iter([Block(("tensor", id(value)), (value.shape.num_elements() or 0) * value.dtype.size)] * is_real)

    def compiled(self) -> Iterable[Compiled]:
        return list(self._compiled.values())

    def start_own_profiler(self, path: str) -> Callable[[], None] | None:
        with suppress(tf.errors.AlreadyExistsError):
            tf.profiler.experimental.start(path)
            self._is_profiling = True
        return self._stop_own_profiler if self._is_profiling else None

    def _stop_own_profiler(self) -> None:
        if self._is_profiling:
            self._is_profiling = False
            tf.profiler.experimental.stop()
