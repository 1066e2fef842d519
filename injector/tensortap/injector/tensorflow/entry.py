"""The patches through which the adapter hears from TensorFlow."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack

from tensortap.injector.host.reports import Report
from tensortap.injector.host.scope import Scope
from tensortap.injector.session import Session
from tensortap.injector.tensorflow import sessions, tapes, xla
from tensortap.injector.tensorflow.backend import TensorFlowBackend, rank_and_size


def attach(session: Session) -> ExitStack:
    with ExitStack() as undo:
        scope = Scope.of(session, undo)
        scope.locate = rank_and_size
        backend = TensorFlowBackend(scope)

        def send(reports: Callable[[], list[Report]]) -> None:
            for report in reports():
                backend.send(report)

        xla.install(undo, lambda reports: scope.guard("compiled steps", send, reports))
        tapes.install(undo, scope, backend)
        sessions.install(undo, scope)
        return undo.pop_all()
