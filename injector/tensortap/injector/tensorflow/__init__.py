"""The TensorFlow adapter: gradient tapes, compiled functions and sessions. Keras has an adapter of its own."""

from __future__ import annotations

from contextlib import ExitStack

from tensortap.injector.graph.scope import Scope
from tensortap.injector.session import Session
from tensortap.injector.tensorflow import sessions, tapes, xla
from tensortap.injector.tensorflow.backend import TensorFlowBackend, rank_and_size
from tensortap.injector.tensorflow.profiling import TensorFlowProfiling


def attach(session: Session) -> ExitStack:
    with ExitStack() as undo:
        scope = Scope.of(session, undo)
        scope.locate = rank_and_size
        TensorFlowProfiling(session, undo)
        backend = TensorFlowBackend(scope)
        xla.install(undo)
        tapes.install(undo, scope, backend)
        sessions.install(undo, scope)
        return undo.pop_all()
