"""What the patches of one process share: the observer, and the logs that are open on each thread."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, TypeVar

from tensortap.core.kinds import Kind
from tensortap.injector.host.arrays import Rows
from tensortap.injector.host.log import Crossing, Log, Term
from tensortap.injector.host.models import Describe
from tensortap.injector.host.observer import Backend, Observer
from tensortap.injector.session import Session

Result = TypeVar("Result")


class _Thread(threading.local):
    """Attributes:
    depth: How many layers, or loss functions, are being called.
    updating: Whether an optimizer is being applied.
    passes: The contexts of the backward passes since the last update.
    inferred: Whether a model has run outside training, and no loss has been computed since.
    """

    def __init__(self) -> None:
        self.logs: list[Log] = []
        self.depth = 0
        self.updating = self.inferred = False
        self.passes: list[Any] = []


class Scope:
    def __init__(self, session: Session) -> None:
        self._session = weakref.proxy(session)
        self.thread = _Thread()
        self.locate: Callable[[], tuple[int, int]] | None = None
        self._observer: Observer | None = None
        self._stopped = False

    @classmethod
    def of(cls, session: Session, undo: ExitStack) -> Scope:
        scope = _scopes.setdefault(session, cls(session))
        undo.callback(scope._stop)
        return scope

    @property
    def observer(self) -> Observer:
        """Made when the process first trains or runs a model, and again in a forked child."""
        recorder = self._session.recorder()
        if self._observer is None or self._observer.recorder is not recorder:
            recorder.locate = self.locate or recorder.locate
            self._observer = Observer(recorder)
        return self._observer

    def guard(self, part: str, work: Callable[..., Result], *args: Any) -> Result | None:
        return None if self._stopped else self.observer.recorder.guard(part, work, *args)

    def cross(self, backend: Backend, layer: Any, is_output: bool, value: Any, describe: Describe) -> None:
        context, tensors = backend.context(), tensors_in(backend, value)
        crossing = Crossing(layer, is_output, tensors, None if self.thread.depth else describe)
        for log in self.thread.logs if tensors else ():
            if log.context == context:
                log.crossings.append(crossing)
            elif is_output:
                log.hidden.append(layer)
                log.crossings += [crossing._replace(tensors=[])] if crossing.describe else []

    def term(self, backend: Backend, stem: str, values: Mapping[Kind, Any], expects: str) -> Term | None:
        tensors = {kind: found[0] for kind, value in values.items() if (found := tensors_in(backend, value))}
        if Kind.LOSS not in tensors:
            return None
        term = Term(stem, tensors, expects)
        for log in self.logs_here(backend):
            log.terms.append(term)
        return term

    def logs_here(self, backend: Backend) -> list[Log]:
        context = backend.context()
        return [log for log in self.thread.logs if log.context == context]

    def _stop(self) -> None:
        self._stopped = True


_scopes: weakref.WeakKeyDictionary[Session, Scope] = weakref.WeakKeyDictionary()


def tensors_in(backend: Backend, value: Any) -> list[Any]:
    """The dense tensors in nested lists, tuples and mappings."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(backend, item)]
    tensor = backend.tensor(value)
    return [] if tensor is None or isinstance(tensor, Rows) else [tensor]
