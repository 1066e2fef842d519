"""Records a stretch of a process that is already running, and leaves the process as it was."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace

from tensortap.core.config import Config
from tensortap.core.format.keys import Stream
from tensortap.injector import session as sessions
from tensortap.injector import startup
from tensortap.injector.endings import ending_by
from tensortap.injector.origin import Origin
from tensortap.injector.recording.output import Destination
from tensortap.injector.seeds import SeedPatches
from tensortap.injector.session import Session
from tensortap.injector.watcher import ImportWatcher

_TRACED_BEFORE = (
    "No model ran while it was recorded. A tf.function that had been called before is not seen: define it again."
)


def outer_session() -> Session | None:
    """The session that is capturing now. Injection has one from here on, even with no framework imported yet."""
    if (origin := startup.injected_origin()) is not None:
        sessions.injected(origin)
    session = sessions.running()
    return session if session is not None and session.is_capturing else None


class Capture:
    """One attempt, from its creation until `end`. Any recording that was under way waits meanwhile."""

    def __init__(self, config: Config, destination: Destination, is_on_standby: bool) -> None:
        self._outer = outer_session()
        with ExitStack() as undo:
            if self._outer is not None:
                self._outer.suspend(f"The script recorded its own training, to {destination.location}.")
                undo.callback(self._outer.resume)
                if self._outer.is_at(destination.location):
                    destination = self._outer.destination
            self.session = Session(config, destination, Origin.unshared(None))
            self.session.is_on_standby = is_on_standby
            self._first_turn = destination.turn
            undo.callback(self._pass_on_turn)
            undo.enter_context(sessions.as_running(self.session))
            undo.callback(self.session.undo.close)
            if self._outer is None and startup.injected_origin() is None:
                seeds = SeedPatches()
                seeds.install()
                undo.callback(seeds.remove)
            for watcher in (
                ImportWatcher(startup.ADAPTERS, lambda name: self.session.attach(name, startup.ADAPTERS[name])),
                ImportWatcher(startup.LIBRARIES, lambda name: self.session.follow(name, startup.LIBRARIES[name])),
            ):
                undo.callback(watcher.remove)
                watcher.install()
            self._undo = undo.pop_all()

    @property
    def turns(self) -> range:
        """The turns of the attempts so far. There is one for each fresh model."""
        return range(self._first_turn, self.session.destination.turn + (self.session.current is not None))

    def owns(self, stream: Stream) -> bool:
        return stream.token == self.session.destination.token and stream.turn in self.turns

    def end(self, error: BaseException | None) -> None:
        """Ends the attempt, as failed or stopped if `error` cut it short, and removes the patches."""
        session = self.session
        if error is None:
            ending = "completed", ""
        else:
            ending = ("stopped", "It was interrupted.") if isinstance(error, KeyboardInterrupt) else ending_by(error)
        with self._undo:
            if "tensorflow" in session.versions:
                session.idle_reason = session.idle_reason or _TRACED_BEFORE
            if not (session.is_on_standby or session.closed or self.turns):
                session.recorder()
            session.finish(False, ending)
            session.let_go()

    def _pass_on_turn(self) -> None:
        """If this attempt was one of the outer recording's trial, that goes on with the next."""
        own = self.session.destination
        if self._outer is not None and self._outer.destination.token == own.token:
            self._outer.destination = replace(own, turn=self.turns.stop)
