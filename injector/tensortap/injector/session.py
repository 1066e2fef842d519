"""A trial that this process may record: its config, the attached adapters, and the recorder once there is one.

Injection has one session. `record()`, and a hook that a script builds for another trial, have their own.
"""

from __future__ import annotations

import atexit
import importlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

from tensortap.core import environment, own_trials
from tensortap.core.config import Config, load_config
from tensortap.core.errors import ConfigError, StoreError
from tensortap.core.format.keys import INDEX
from tensortap.core.stores import is_s3, open_store
from tensortap.core.versions import why_unsupported
from tensortap.injector import exit_status
from tensortap.injector.console import say
from tensortap.injector.endings import Ending, Endings
from tensortap.injector.origin import Origin
from tensortap.injector.recording.metric_log import MetricLog
from tensortap.injector.recording.output import Destination
from tensortap.injector.recording.recorder import Recorder
from tensortap.injector.recording.run_setup import RunSetup
from tensortap.injector.signal_handlers import reraise_if_from_handler

SAGEMAKER_TRIAL = "/opt/ml/output/tensors"


class Session:
    """One trial's recording in this process.

    A process that only imports a framework, as launchers and data loaders do, never gets a recorder.

    Attributes:
        origin: The launch, for a session that captures automatically.
        configure: Gives the config when the recorder is made. A hook may have changed it by then.
        locate: A hook's way to tell the worker's rank and the number of workers.
        idle_reason: Why no step was recorded, should none be.
        before_flush: What hooks still hold is written by these. They are told whether the trial ends.
        is_capturing: Whether adapters are to find the steps.
        is_on_standby: Whether it is dropped unless the script trains, so that inference need not be watched.
        metrics, setup: What the script gives to its trainer and its trackers.
    """

    def __init__(self, config: Config, destination: Destination, origin: Origin | None = None) -> None:
        self.config = config
        self.destination = destination
        self.origin = origin
        self.configure: Callable[[], Config] = lambda: config
        self.locate: Callable[[], tuple[int, int]] | None = None
        self.idle_reason = ""
        self.before_flush: list[Callable[[bool], None]] = []
        #: These are given each recorder as it is made, the first of each attempt.
        self.on_recorder: list[Callable[[Recorder], None]] = []
        #: These are told the name of each further framework, before its adapter is attached.
        self.before_attach: list[Callable[[str], None]] = []
        self.versions: dict[str, str] = {}
        self.undo = ExitStack()
        #: True while Keras computes with PyTorch, whose adapter then stands aside so that nothing is recorded twice.
        self.keras_is_running = False
        self.is_capturing = origin is not None
        self.closed = False
        self.current: Recorder | None = None
        self._thread = threading.current_thread()
        self._gaps: dict[str, str] = {}
        self.is_on_standby = False
        self.metrics = MetricLog()
        self.setup = RunSetup(origin.folder if origin else "")
        self._frameworks: dict[str, str] = {}
        self._libraries: dict[str, str] = {}

    @property
    def is_temporary(self) -> bool:
        """Whether the process goes on after it, so that it must leave the script's models as they were."""
        return self in _nested

    def attach(self, framework: str, adapter: str) -> None:
        """Attaches an adapter, which is named as `module:function`, takes the session and patches the framework."""
        self._frameworks[framework] = adapter
        if not self.is_capturing:
            return
        for tell in self.before_attach:
            tell(framework)
        version = self.versions[framework] = str(getattr(sys.modules[framework], "__version__", "unknown"))
        if reason := why_unsupported(framework, version):
            self.leave_out(framework, reason)
            return
        module, _, function = adapter.partition(":")
        try:
            self.undo.enter_context(getattr(importlib.import_module(module), function)(self))
        except Exception as error:
            reraise_if_from_handler(error)
            self.leave_out(framework, f"{framework} {version} is not recorded: tensortap failed with {error!r}.")

    def follow(self, library: str, tracker: str) -> None:
        """Patches the module of a trainer or a tracker. `tracker` names its module in `trackers`."""
        self._libraries[library] = tracker
        if not self.is_capturing:
            return
        try:
            attach = importlib.import_module(f"tensortap.injector.trackers.{tracker}").attach
            self.undo.enter_context(attach(self, library))
        except Exception as error:
            reraise_if_from_handler(error)
            self.gap(f"What is logged to {library.partition('.')[0]}", f"tensortap failed with {error!r}.")

    def suspend(self, reason: str) -> None:
        """Ends the attempt and removes the patches, so that another session can capture until `resume`."""
        self.is_capturing = False
        self.idle_reason = self.idle_reason or reason
        try:
            self.next_attempt()
        finally:
            self.undo.close()
            self.on_recorder.clear()

    def resume(self) -> None:
        self.is_capturing = not self.closed
        for framework, adapter in list(self._frameworks.items()):
            self.attach(framework, adapter)
        for library, tracker in list(self._libraries.items()):
            self.follow(library, tracker)

    def recorder(self) -> Recorder:
        return self.current or self.recorder_for(self.configure())

    def recorder_for(self, config: Config) -> Recorder:
        """The recorder under this config. A change of config keeps the stream and the step numbers."""
        if self.current is None:
            self.current = Recorder(config, self.destination, self.versions)
            self.note_thread()
            for gap in self._gaps.items():
                self.current.gap(*gap)
            _recording.add(self)
            if self.is_capturing:
                self.metrics.adopt(self.current)
                self.setup.adopt(self.current)
            for adopt in self.on_recorder:
                adopt(self.current)
        elif config != self.current.config:
            self._settle(False)
            self.current = self.current.successor(config)
        self.current.locate = self.locate or self.current.locate
        return self.current

    def next_attempt(self) -> None:
        """Ends the current attempt as completed. The next recorder starts another, with steps from 0.

        This is for a script that trains fresh models in turn. Every rank calls it. With no recorder it does nothing.
        """
        if self.current is None or self.closed:
            return
        self._settle(False)
        self.metrics.write(ends=True)
        try:
            self.current.close("completed")
        finally:
            self.let_go()

    def leave_out(self, framework: str, reason: str) -> None:
        """States that a framework is not recorded. Child processes that import it too keep quiet."""
        self.gap(f"Models of {framework}", reason)
        self.gap("Nothing captured", reason)  # readers drop this one if another framework is recorded
        self.idle_reason = f"tensortap is not attached to {framework}."
        reported = os.environ.get(environment.NOT_ATTACHED, "").split()
        if framework not in reported:
            os.environ[environment.NOT_ATTACHED] = " ".join([*reported, framework])
            self.recorder()
            say(f"{reason} Training goes on.")

    def note_thread(self) -> None:
        """The calling thread is the one that trains, unless it is a graph's, for which that one waits."""
        if type(thread := threading.current_thread()).__name__ != "_DummyThread":
            self._thread = thread

    def gap(self, what: str, reason: str) -> bool:
        """States what was not captured, without starting the recorder. Returns whether that is news."""
        is_new = what not in self._gaps
        self._gaps.setdefault(what, reason)
        if self.current is not None and is_new:
            self.current.gap(what, reason)
        return is_new

    def is_at(self, location: str) -> bool:
        folder = self.destination.folder
        remote = self.destination.remote
        if is_s3(location):
            return remote is not None and location.rstrip("/") == remote.rstrip("/")
        return folder is not None and os.path.realpath(location) == os.path.realpath(folder)

    def stand_down(self, successor: Session) -> None:
        """Ends automatic capture, as a hook takes over. What has been recorded stays."""
        if not self.is_capturing:
            return
        self.is_capturing = False
        self.metrics.write(ends=True)
        if self.current is not None:
            self.current = self.current.without_adapters()
        self.undo.close()
        if successor is not self and not self.closed:
            self.idle_reason = f"The script's own hook took over, and saves to {successor.destination.location}."
            self.gap("Automatic capture, from here on", self.idle_reason)
            self.recorder()

    def flush(self, location: str) -> bool:
        """Writes what is pending, for a reader in this process. Other threads get what has arrived."""
        if self.closed or not self.is_at(location):
            return False
        if self.current is None and (self.is_capturing or not self._trial_is_empty()):
            return False
        if self._thread is not threading.current_thread() and self._thread.is_alive():
            return False
        self._settle(False)
        self.metrics.write(ends=False)
        return self.recorder().flush(upload=is_s3(location))

    def finish(self, report_if_empty: bool, ending: Ending | None = None) -> None:
        """Ends the trial, by default with the status of the process."""
        if report_if_empty and self.current is None and not self.closed and self._trial_is_empty():
            self.recorder()
        try:
            self.close(*(ending or _recording.endings.ending()))
        finally:
            self.is_capturing = False
            self.undo.close()

    def close(self, status: str, reason: str) -> None:
        if self.closed:
            return
        try:
            self._settle(True)
            self.metrics.write(ends=True)
        finally:
            self.closed = True
            _recording.discard(self)
            if self.current is not None:
                self.current.idle_reason = self.idle_reason
                self.current.close(status, reason)

    def let_go(self) -> None:
        """Counts the closed attempt as over, and frees what its recorder holds, such as copies of weights."""
        if self.current is not None:
            self.current = None
            self.destination = replace(self.destination, turn=self.destination.turn + 1)

    def _settle(self, closing: bool) -> None:
        for write in list(self.before_flush):
            write(closing)

    def _trial_is_empty(self) -> bool:
        with suppress(StoreError):
            return not open_store(self.destination.location, retries=False).list(INDEX)
        return True


class _Recording:
    """The sessions that have a recorder in this process. They end when it does."""

    def __init__(self) -> None:
        self._sessions: list[Session] = []
        self._is_watching = False
        self.endings = Endings(self.close)

    def add(self, session: Session) -> None:
        if session not in self._sessions:
            self._sessions.append(session)
        own_trials.writers.add(session.flush)
        if not self._is_watching:
            self._is_watching = True
            self.endings.watch()

    def discard(self, session: Session) -> None:
        if session in self._sessions:
            self._sessions.remove(session)
        own_trials.writers.discard(session.flush)

    def close(self, status: str, reason: str) -> None:
        for session in list(self._sessions):
            session.close(status, reason)

    def stop_if_idle(self) -> None:
        """Stops watching how the process ends, if no trial depends on that."""
        if not self._sessions:
            self.forget()

    def forget(self) -> None:
        """The parent's unwritten steps are the parent's to write. A child that trains gets a recorder of its own."""
        for session in self._sessions:
            session.current = None
            session.metrics.forget()
        self.endings.forget()
        self._sessions = []
        self._is_watching = False
        self.endings = Endings(self.close)


_recording = _Recording()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_recording.forget)
_session: Session | None = None
_nested: list[Session] = []


def running() -> Session | None:
    """The session of the innermost `record()`, or else injection's, if that is on."""
    return _nested[-1] if _nested else _session


@contextmanager
def as_running(session: Session) -> Iterator[None]:
    _nested.append(session)
    try:
        yield
    finally:
        _nested.remove(session)
        _recording.stop_if_idle()


def own(destination: Destination) -> Session:
    """A session for a hook of the script's own, which ends with the process at the latest."""
    exit_status.watch()
    session = Session(Config(), destination)
    pid = os.getpid()
    own_trials.writers.add(session.flush)
    atexit.register(lambda: session.finish(report_if_empty=os.getpid() == pid))
    return session


def attach(origin: Origin, framework: str, adapter: str) -> None:
    if (session := injected(origin)) is not None:
        session.attach(framework, adapter)


def follow(origin: Origin, library: str, tracker: str) -> None:
    if (session := injected(origin)) is not None:
        session.follow(library, tracker)


def finish(origin: Origin, report_if_empty: bool) -> None:
    if (session := injected(origin)) is not None:
        session.finish(report_if_empty)


def injected(origin: Origin) -> Session | None:
    """Injection's session, which is made at the first call. None if its config is not valid."""
    global _session
    if _session is None and os.environ.get(environment.DISABLE) != "config":
        try:
            config = load_config(origin.config_file)
        except ConfigError as error:
            say(f"{error} Nothing is recorded; training goes on.")
            os.environ[environment.DISABLE] = "config"  # one warning, rather than one from each child process
            return None
        if (board := config.options.tensorboard_dir) and "://" not in board:
            config = config.with_tensorboard_dir(os.path.join(origin.folder, os.path.expanduser(board)))
        _session = Session(config, destination_of(config, origin), origin)
    return _session


def destination_of(config: Config, origin: Origin) -> Destination:
    if config.local_path:
        folder = os.path.join(origin.folder, os.path.expanduser(config.local_path))
    elif config.s3_path:
        return Destination(None, origin.token, config.s3_path)
    else:
        folder = SAGEMAKER_TRIAL if origin.on_sagemaker else os.path.join(origin.folder, "trials-out", origin.name)
    return Destination(folder, origin.token, config.s3_path, os.environ.get(environment.SHOWN_PATH, ""))
