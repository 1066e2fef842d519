"""Gradient tapes, whether a script's own or those inside Keras's `fit`. Each has a log of what ran under it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record

from tensortap.injector.host.log import Log
from tensortap.injector.host.models import ByIdentity
from tensortap.injector.host.scope import Scope
from tensortap.injector.patches import patch
from tensortap.injector.tensorflow.backend import TensorFlowBackend

Function = Callable[..., Any]


def install(undo: ExitStack, scope: Scope, backend: TensorFlowBackend) -> None:
    tapes = _Tapes(scope, backend)
    patch(undo, tf.GradientTape, "_push_tape", tapes.push)
    patch(undo, tf.GradientTape, "_pop_tape", tapes.pop)
    patch(undo, tf.GradientTape, "gradient", tapes.gradient)


class _Tapes:
    def __init__(self, scope: Scope, backend: TensorFlowBackend) -> None:
        self._scope, self._backend = scope, backend
        self._logs: ByIdentity[Log] = ByIdentity()

    def push(self, original: Function) -> Function:
        @functools.wraps(original)
        def _push_tape(tape: Any) -> None:
            if tape._tape is None:  # a new tape, or one that was reset
                self._logs.pop(tape)
            original(tape)
            if self._backend.is_watchable():
                self._scope.thread.logs.append(
                    self._logs.get(tape) or self._logs.put(tape, Log(self._backend.context()))
                )

        return _push_tape

    def pop(self, original: Function) -> Function:
        @functools.wraps(original)
        def _pop_tape(tape: Any) -> None:
            original(tape)
            thread, closed = self._scope.thread, self._logs.get(tape)
            thread.logs = [log for log in thread.logs if log is not closed]

        return _pop_tape

    def gradient(self, original: Function) -> Function:
        @functools.wraps(original)
        def gradient(
            tape: Any, /, target: Any, sources: Any, output_gradients: Any = None, *args: Any, **kwargs: Any
        ) -> Any:
            gradients = original(tape, target, sources, output_gradients, *args, **kwargs)
            log = self._logs.get(tape) if tape._persistent else self._logs.pop(tape)
            # With `output_gradients` this is one link of a longer chain, as in a Jacobian or a custom gradient.
            if log is not None and output_gradients is None and not self._scope.thread.updating:
                pairs = zip(tf.nest.flatten(gradients), tf.nest.flatten(sources), strict=False)
                if trained := [(gradient, source) for gradient, source in pairs if _is_variable(source)]:
                    self._scope.guard("gradient tapes", self._report, log, target, trained)
            return gradients

        return gradient

    def _report(self, log: Log, target: Any, pairs: list[tuple[Any, Any]]) -> None:
        """A tape differentiates the sum of whatever it is given."""
        context = self._backend.context()
        with record.stop_recording():
            sums = [tf.reduce_sum(part) if part.shape.rank != 0 else part for part in tf.nest.flatten(target)]
            loss = sums[0] if len(sums) == 1 else tf.add_n([tf.cast(part, tf.float32) for part in sums])
        self._scope.observer.backward(self._backend, log, loss, pairs)
        self._scope.thread.passes = [*self._scope.thread.passes[-8:], context]


def _is_variable(source: Any) -> bool:
    """Keras 3 wraps TensorFlow's variables in its own."""
    return isinstance(source, tf.Variable) or isinstance(getattr(source, "_value", None), tf.Variable)
