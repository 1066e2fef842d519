"""What the patches of one process share: the observer, and the logs that are open on each thread."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from tensortap.core.format.events.incidents import CRASH
from tensortap.core.kinds import Kind
from tensortap.core.modes import ModeKeys
from tensortap.injector.graph.arrays import SparseGradient
from tensortap.injector.graph.dispatcher import Dispatcher
from tensortap.injector.graph.forward_log import ForwardLog, LayerIO, Term
from tensortap.injector.graph.history import NewVariables
from tensortap.injector.graph.locate_nonfinite import place_of
from tensortap.injector.graph.models import ByIdentity, Describe
from tensortap.injector.graph.observer import Backend, Observer
from tensortap.injector.graph.wrappers import Result
from tensortap.injector.monitors.incidents import Location, Snapshot, Trigger
from tensortap.injector.profiling.profiler import Profiler
from tensortap.injector.recording.lineage import MOST_ATTEMPTS
from tensortap.injector.session import Session


class _Thread(threading.local):
    """One thread's open logs, and where it is in a step.

    Attributes:
        depth: How many layers, or loss functions, are being called.
        updating: Whether an optimizer is being applied.
        passes: The identities of the contexts of the backward passes since the last update.
        inferred: Whether a model has run outside training, and no loss has been computed since.
        rates: If they are wanted, the learning rates that the running optimizer has asked for, with their contexts.
        outputs: What models have returned outside training, until a loss is computed from it.
    """

    def __init__(self) -> None:
        self.logs: list[ForwardLog] = []
        self.depth = 0
        self.updating = self.inferred = False
        self.passes: list[int] = []
        self.rates: list[tuple[Any, Any]] | None = None
        self.outputs: ByIdentity[bool] = ByIdentity()


class Scope:
    def __init__(self, session: Session) -> None:
        self._session = weakref.proxy(session)
        self.thread = _Thread()
        self.locate: Callable[[], tuple[int, int]] | None = None
        self._observer: Observer | None = None
        self._stopped = False
        #: The number of steps before the latest exception in a layer, and how deep that layer is.
        self._failure = -1, 0
        self._trained: ByIdentity[bool] = ByIdentity()

    @classmethod
    def of(cls, session: Session, undo: ExitStack) -> Scope:
        scope = _scopes.setdefault(session, cls(session))
        Profiler.of(session, undo)
        undo.callback(scope._stop)
        return scope

    @property
    def observer(self) -> Observer:
        """The observer. It is made at the first call of a model, and again for each attempt and in a forked child."""
        recorder = self._session.recorder()
        if self._observer is None or self._observer.recorder is not recorder:
            recorder.locate = self.locate or recorder.locate
            self._observer = Observer(recorder)
        return self._observer

    def has_trained(self, variable: Any) -> bool:
        return bool(self._trained.get(_innermost(variable)))

    def register_variables(self, new: NewVariables) -> None:
        """Call it before variables are first trained, and before they get names. A fresh model begins an attempt."""
        self.guard("the check for fresh models", self._register_variables, new)

    def _register_variables(self, new: NewVariables) -> None:
        is_related = any(map(self.has_trained, (*new.variables, *new.others)))
        for variable in new.variables:
            self._trained.put(_innermost(variable), True)
        if is_related or not new.variables:
            return
        observer = self.observer
        steps = observer.recorder.steps_begun(ModeKeys.TRAIN)
        if self._has_attempts_left() and observer.dispatcher.training.history.is_over(new, steps):
            self._next_attempt()
        self.observer.dispatcher.training.history.io_sizes.add(new.io_sizes)

    def _has_attempts_left(self) -> bool:
        return bool(self._session.destination.turn + 1 < MOST_ATTEMPTS)

    def _next_attempt(self) -> None:
        observer = self.observer
        self._session.next_attempt()
        observer.dispatcher.successor = functools.partial(self._dispatcher_for, observer)

    def _dispatcher_for(self, observer: Observer, trains: bool) -> Dispatcher | None:
        """Who takes the transfers of a graph that was traced in an earlier attempt. Training begins a new attempt."""
        if self._stopped:
            current = next(iter(_scopes.values()), None)
            return None if current is None else current._take_over(observer, trains)
        if not trains:
            return self.observer.dispatcher
        if not self._has_attempts_left():
            reason = f"They were traced in an earlier attempt, and a process makes at most {MOST_ATTEMPTS} attempts."
            self.observer.recorder.gap("Some TRAIN steps", reason)
            return None
        self._next_attempt()
        return self._go_on_with(observer)

    def _take_over(self, observer: Observer, trains: bool) -> Dispatcher | None:
        """Who takes the transfers of a graph that was traced during an earlier `record()`."""
        recorder = self._session.recorder()
        if recorder.config.collections != observer.recorder.config.collections:
            recorder.gap("Steps of a tf.function", "It was traced under another config. Define it again.")
            return None
        if trains and not recorder.steps_begun(ModeKeys.TRAIN):
            if self._observer is not None:
                self._observer.dispatcher.run(self._observer.dispatcher.commit)
                self._observer.dispatcher.successor = functools.partial(self._dispatcher_for, self._observer)
            return self._go_on_with(observer)
        return self._dispatcher_for(observer, trains)

    def _go_on_with(self, observer: Observer) -> Dispatcher:
        recorder = self._session.recorder()
        recorder.locate = self.locate or recorder.locate
        observer.move_to(recorder)
        self._observer = observer
        return observer.dispatcher

    def guard(self, part: str, work: Callable[..., Result], *args: Any) -> Result | None:
        return None if self._stopped else self.observer.recorder.guard(part, work, *args)

    def commit_evaluation(self) -> None:
        if self._observer is not None and not self._stopped:
            self._observer.dispatcher.run(self._observer.dispatcher.inference.commit)

    def log_layer(self, backend: Backend, layer: Any, is_output: bool, value: Any, describe: Describe) -> None:
        context = backend.context()
        tensors = tensors_in(backend, value)
        io = LayerIO(layer, is_output, tensors, None if self.thread.depth else describe)
        for log in self.thread.logs if tensors else ():
            if log.context == context:
                log.layer_ios.append(io)
            elif is_output:
                log.hidden.append(layer)
                log.layer_ios += [io._replace(tensors=[])] if io.describe else []

    def note_failure(self, backend: Backend, layer: Any, given: Any, error: Exception) -> None:
        """Notes the innermost layer that an exception leaves. It is saved if the run fails before another step."""
        observer = self.observer
        recorder = observer.recorder
        known = observer.models.layer(layer)
        steps = sum(map(recorder.steps_begun, ModeKeys))
        if known is None or (self._failure[0] == steps and self._failure[1] > self.thread.depth):
            return
        self._failure = steps, self.thread.depth
        tensors = tensors_in(backend, given)
        facts = {
            "error": type(error).__name__,
            "shapes": [[None if size is None else int(size) for size in x.shape] for x in tensors],
            "dtypes": [str(getattr(x.dtype, "name", x.dtype)).removeprefix("torch.") for x in tensors],
        }
        snapshot = Snapshot(recorder.steps_begun(ModeKeys.TRAIN), Location("forward", place_of(known), facts=facts))
        snapshot.missing = dict.fromkeys(("batch", "weights", "rng"), "The step failed before it had handed them over.")

        def save() -> None:
            if sum(map(recorder.steps_begun, ModeKeys)) == steps:
                observer.dispatcher.training.monitors.save(Trigger(CRASH, dict), lambda _: snapshot)

        recorder.on_failure = save

    def term(self, backend: Backend, stem: str, values: Mapping[Kind, Any], expects: str) -> Term | None:
        tensors = {kind: found[0] for kind, value in values.items() if (found := tensors_in(backend, value))}
        if Kind.LOSS not in tensors:
            return None
        term = Term(stem, tensors, expects)
        for log in self.logs_here(backend):
            log.terms.append(term)
        return term

    def logs_here(self, backend: Backend) -> list[ForwardLog]:
        context = backend.context()
        return [log for log in self.thread.logs if log.context == context]

    def _stop(self) -> None:
        self._stopped = True
        for session in [session for session, scope in _scopes.items() if scope is self]:
            del _scopes[session]
        if self._observer is not None:
            self._observer.dispatcher.successor = functools.partial(self._dispatcher_for, self._observer)


_scopes: weakref.WeakKeyDictionary[Session, Scope] = weakref.WeakKeyDictionary()


def _innermost(variable: Any) -> Any:
    """The TensorFlow variable inside a Keras 3 one, since a script may train either."""
    inner = getattr(variable, "_value", None)
    return inner if hasattr(inner, "assign") else variable


def tensors_in(backend: Backend, value: Any) -> list[Any]:
    """The dense tensors in nested lists, tuples and mappings."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(backend, item)]
    tensor = backend.tensor(value)
    return [] if tensor is None or isinstance(tensor, SparseGradient) else [tensor]
