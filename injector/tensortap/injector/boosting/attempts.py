"""Gives each boosted model an attempt of its own. XGBoost and LightGBM share this, as a script may use both."""

from __future__ import annotations

import multiprocessing
import os
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar

from tensortap.core.format.events.boosting import BoostingEvent
from tensortap.core.modes import ModeKeys
from tensortap.injector.boosting.config import for_boosting
from tensortap.injector.boosting.rounds import Rounds
from tensortap.injector.console import say
from tensortap.injector.profiling.profiler import Profiler
from tensortap.injector.recording.lineage import MOST_ATTEMPTS
from tensortap.injector.session import Session
from tensortap.injector.signal_handlers import reraise_if_from_handler

Result = TypeVar("Result")
#: Gives the rank of a worker, and the number of workers.
Locate = Callable[[], tuple[int, int]]
_LIBRARIES = {"xgboost", "lightgbm"}
_ROUNDS = "boosting rounds"


class Attempts:
    """One model is recorded at a time. A `call` is any object that lives as long as one call of `train` or `cv`."""

    def __init__(self, session: Session) -> None:
        self._session = weakref.proxy(session)
        self._lock = threading.RLock()
        self._rounds: Rounds | None = None
        self._call: Callable[[], object] = lambda: None
        self._held_out: list[int] = []
        self._thread = 0
        self._threads = threading.local()

    @classmethod
    def of(cls, session: Session, undo: ExitStack) -> Attempts:
        Profiler.of(session, undo)
        if session not in _attempts:
            _attempts[session] = cls(session)
            undo.callback(_attempts.pop, session)
            session.before_attach.append(_attempts[session]._make_way)
            undo.callback(session.before_attach.remove, _attempts[session]._make_way)
        return _attempts[session]

    def guard(self, part: str, work: Callable[..., Result], *args: Any) -> Result | None:
        """The failure boundary for work that comes before there is a recorder."""
        try:
            return work(*args)
        except Exception as error:
            reraise_if_from_handler(error)
            if self._session.gap(part, f"tensortap failed with {error!r}."):
                say(f"Not recorded: {part}. tensortap failed with {error!r}. Training goes on.")
            return None

    def begin(self, call: object, facts: BoostingEvent, held_out: list[int], locate: Locate | None = None) -> None:
        """Call it before the first round. `held_out` has the `checksums` of the sets besides the training set."""
        self._threads.is_training = True
        with self._lock:
            if not self._session.is_capturing or self._session.closed:
                return
            if self._call() is not None and self._thread != threading.get_ident():
                self._leave_out("Models that were trained at the same time", "A process records one model at a time.")
                return
            self._call = lambda: None
            if (held_out == self._held_out and self._goes_on(facts)) or self._begin_attempt(facts, locate):
                self._held_out = held_out
                self._call = weakref.ref(call)
                self._thread = threading.get_ident()

    def run(self, call: object, work: Callable[[Rounds], None]) -> None:
        """Does the work if that call is being recorded."""
        rounds = self._rounds
        if self._call() is call and rounds is not None and self._is_current and self._session.is_capturing:
            rounds.recorder.guard(_ROUNDS, work, rounds)

    def end(self, call: object) -> None:
        """The attempt stays open for what the script logs afterwards, and for more rounds of the same model.

        It ends here if a network might be trained next, or if this is a pool's process, which is killed when idle.
        """
        self._threads.is_training = False
        with self._lock:
            if self._call() is call:
                self._call = lambda: None
                has_networks = bool(self._session.versions.keys() - _LIBRARIES)
                if self._is_current and (has_networks or multiprocessing.parent_process()):
                    self.guard(_ROUNDS, self._session.next_attempt)

    def note_own_loop(self) -> None:
        """Call it when a model is updated, to state the gap if the thread is not in `train` or `cv`."""
        if not getattr(self._threads, "is_training", False):
            reason = "The script calls Booster.update itself. Only train, cv and the scikit-learn classes are recorded."
            self._session.idle_reason = self._session.idle_reason or reason
            self._session.gap("Some boosting rounds", reason)

    @property
    def _is_current(self) -> bool:
        return self._rounds is not None and self._rounds.recorder is self._session.current

    def _make_way(self, framework: str) -> None:
        """A framework of networks that is imported after the trees were trained gets an attempt of its own."""
        with self._lock:
            if framework not in _LIBRARIES and self._is_current and self._call() is None:
                self.guard(_ROUNDS, self._session.next_attempt)

    def _goes_on(self, facts: BoostingEvent) -> bool:
        """Whether the model is that of the attempt so far, by its number of rounds."""
        rounds = self._rounds
        if rounds is None or not self._is_current or rounds.facts.library != facts.library:
            return False
        return 0 < facts.earlier_rounds == rounds.facts.earlier_rounds + rounds.count

    def _begin_attempt(self, facts: BoostingEvent, locate: Locate | None) -> bool:
        session = self._session
        earlier = session.current
        if earlier is not None and not self._is_current and earlier.steps_begun(ModeKeys.TRAIN):
            reason = "A network was trained first, and may go on. To record both, fit the trees first."
            self._leave_out(f"Models of {facts.library}", reason)
            return False
        if session.destination.turn + (earlier is not None) >= MOST_ATTEMPTS:
            self._leave_out("Later models", f"A process records at most {MOST_ATTEMPTS}.")
            return False
        if earlier is not None and earlier.steps_in_all:
            if not self._is_current:
                earlier.gap("Networks that run after this", f"A model of {facts.library} began the next attempt.")
            session.next_attempt()
        recorder = session.recorder_for(for_boosting(session.configure()))
        recorder.locate = locate or recorder.locate
        recorder.is_alone = True
        self._rounds = Rounds(recorder, facts, session.setup)
        return True

    def _leave_out(self, what: str, reason: str) -> None:
        if self._session.gap(what, reason):
            say(f"Not recorded: {what[0].lower()}{what[1:]}. {reason}")


_attempts: weakref.WeakKeyDictionary[Session, Attempts] = weakref.WeakKeyDictionary()


def _after_fork() -> None:
    for attempts in _attempts.values():
        attempts._lock = threading.RLock()
        attempts._call = lambda: None


os.register_at_fork(after_in_child=_after_fork)
