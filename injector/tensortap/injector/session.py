"""Injection's state in this process: the config, the attached adapters, and the recorder once there is one."""

from __future__ import annotations

import importlib
import os
import sys
from contextlib import ExitStack, suppress

from tensortap.core import environment
from tensortap.core.config import Config, load_config
from tensortap.core.errors import ConfigError, StoreError
from tensortap.core.format.keys import INDEX
from tensortap.core.stores import open_store
from tensortap.injector.console import say
from tensortap.injector.endings import Endings
from tensortap.injector.origin import Origin
from tensortap.injector.recording.output import Destination
from tensortap.injector.recording.recorder import Recorder

_SAGEMAKER_TRIAL = "/opt/ml/output/tensors"


class Session:
    """A process that only imports a framework, as launchers and data loaders do, never gets a recorder."""

    def __init__(self, config: Config, destination: Destination) -> None:
        self.config, self.destination = config, destination
        self.versions: dict[str, str] = {}
        self.undo = ExitStack()
        #: True while Keras computes with PyTorch, whose adapter then stands aside so that nothing is recorded twice.
        self.keras_is_running = False
        self._recorder: Recorder | None = None
        self._endings = Endings(self._close)
        os.register_at_fork(after_in_child=self._forked)

    def recorder(self) -> Recorder:
        if self._recorder is None:
            self._recorder = Recorder(self.config, self.destination, self.versions)
            self._endings.watch()
        return self._recorder

    def finish(self, report_if_empty: bool) -> None:
        if report_if_empty and self._recorder is None and self._trial_is_empty():
            self.recorder()
        self._close(*self._endings.ending())
        self.undo.close()

    def _trial_is_empty(self) -> bool:
        with suppress(StoreError):
            return not open_store(self.destination.location, retries=False).list(INDEX)
        return True

    def _close(self, status: str, reason: str) -> None:
        if self._recorder is not None:
            self._recorder.close(status, reason)

    def _forked(self) -> None:
        """The parent's unwritten steps are the parent's to write. A child that trains gets a recorder of its own."""
        self._recorder = None
        self._endings.forget()
        self._endings = Endings(self._close)


_session: Session | None = None


def attach(origin: Origin, framework: str, adapter: str) -> None:
    """`adapter` names, as `module:function`, a function that takes the session and patches the framework."""
    if (session := _open(origin)) is None:
        return
    version = session.versions[framework] = str(getattr(sys.modules[framework], "__version__", "unknown"))
    module, _, function = adapter.partition(":")
    try:
        session.undo.enter_context(getattr(importlib.import_module(module), function)(session))
    except Exception as error:
        session.recorder().fail(f"{framework} {version}", error)


def finish(origin: Origin, report_if_empty: bool) -> None:
    if (session := _open(origin)) is not None:
        session.finish(report_if_empty)


def _open(origin: Origin) -> Session | None:
    global _session
    if _session is None and os.environ.get(environment.DISABLE) != "config":
        try:
            config = load_config(origin.config_file)
        except ConfigError as error:
            say(f"{error} Nothing is recorded; training goes on.")
            os.environ[environment.DISABLE] = "config"  # one warning, rather than one from each child process
            return None
        _session = Session(config, _destination(config, origin))
    return _session


def _destination(config: Config, origin: Origin) -> Destination:
    if config.local_path:
        folder = os.path.join(origin.folder, os.path.expanduser(config.local_path))
    elif config.s3_path:
        return Destination(None, origin.token, config.s3_path)
    else:
        folder = _SAGEMAKER_TRIAL if origin.on_sagemaker else os.path.join(origin.folder, "trials-out", origin.name)
    return Destination(folder, origin.token, config.s3_path)
