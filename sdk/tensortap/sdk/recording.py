"""Recording from inside a process that is already running, such as a notebook's kernel."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensortap.core import own_trials
from tensortap.core.config import Config, parse_config, read_document
from tensortap.core.errors import ConfigError, StoreError, TrialNotFound
from tensortap.core.format.keys import INDEX, Stream, new_token, parse_index
from tensortap.core.stores import is_s3, open_store
from tensortap.sdk.debugger.configs import DebuggerHookConfig, debug_document
from tensortap.sdk.plan import DEFAULT_OUTPUT, locate, new_job_name

if TYPE_CHECKING:
    from tensortap.injector.in_process import Capture
    from tensortap.trials import Trial
    from tensortap.trials.reader.attempts import Attempt

Location = str | os.PathLike[str]
GivenConfig = Mapping[str, Any] | DebuggerHookConfig | Location | None


def record(path: Location | None = None, config: GivenConfig = None) -> Recording:
    """Records the training in a `with` block. The framework, the model and the optimizer may exist already.

    Args:
        path: A folder or an s3:// path. Each block that records there adds an attempt. By default it is the config's,
            or the trial that the process is being recorded to, or else a new folder under trials-out.
        config: What a debughookconfig.json holds, the path of one, or a `DebuggerHookConfig`. By default, the health
            record is kept.
    """
    return Recording(path, config)


class Recording:
    """What `record` returns. `path` is where the trial is."""

    def __init__(self, path: Location | None, config: GivenConfig) -> None:
        from tensortap.injector.in_process import outer_session

        outer = outer_session()
        self._config = outer.config if outer is not None and config is None else _parsed(config)
        if path is None and isinstance(config, DebuggerHookConfig):
            path = config.s3_output_path
        if path is None and config is not None:
            path = self._config.s3_path or self._config.local_path
        if path is None and outer is not None:
            path = outer.destination.location
        self.path = locate(f"{DEFAULT_OUTPUT}/{new_job_name('notebook')}" if path is None else path)
        self._capture: Capture | None = None
        self._is_under_way = False

    def __repr__(self) -> str:
        return f"<Recording to {self.path!r}>"

    def __enter__(self) -> Recording:
        self.begin()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.end(error)

    def begin(self, is_on_standby: bool = False) -> None:
        """With `is_on_standby`, nothing is written unless a model runs."""
        from tensortap.injector.in_process import Capture
        from tensortap.injector.recording.output import Destination

        if self._is_under_way:
            raise ConfigError("This recording is under way already. Call record() again for another one.")
        if is_s3(self.path):
            destination = Destination(None, new_token(), self.path)
        else:
            _check_writable(self.path)
            destination = Destination(self.path, new_token())
        self._capture = Capture(self._config, destination, is_on_standby)
        self._is_under_way = True

    def end(self, error: BaseException | None = None) -> bool:
        """Ends the attempt, as failed if there is an `error`. Returns whether anything was written."""
        capture = self._begun()
        if self._is_under_way:
            self._is_under_way = False
            capture.end(error)
        return bool(capture.turns)

    @property
    def trial(self) -> Trial:
        """The block's own attempt, or the last of them. Inside the block, it has the steps so far."""
        return self._open(self._attempts()[-1:])[0]

    @property
    def trials(self) -> list[Trial]:
        """An attempt for each fresh model that the block trained."""
        return self._open(self._attempts())

    @property
    def streams(self) -> list[Stream]:
        return [worker.stream for _, attempt in self._attempts() for worker in attempt.workers]

    def _begun(self) -> Capture:
        if self._capture is None:
            raise ConfigError("Nothing has been recorded yet. Train inside `with record() as run:`.")
        return self._capture

    def _attempts(self) -> list[tuple[int, Attempt]]:
        """This recording's attempts, each with its place from the end of the trial's, where -1 is the last."""
        from tensortap.trials.reader.attempts import group_attempts

        capture = self._begun()
        if self._is_under_way:
            capture.session.recorder()
            own_trials.catch_up(self.path)
        attempts = group_attempts(parse_index(open_store(self.path).list(INDEX)))
        own = [
            (place, attempt)
            for place, attempt in enumerate(attempts, -len(attempts))
            if any(capture.owns(worker.stream) for worker in attempt.workers)
        ]
        if not own:
            raise TrialNotFound(f"{self.path} does not have this recording. It was removed, or could not be written.")
        return own

    def _open(self, attempts: list[tuple[int, Attempt]]) -> list[Trial]:
        from tensortap.trials import create_trial

        count = create_trial(self.path).attempts
        return [create_trial(self.path, attempt=count + place) for place, _ in attempts]


def _parsed(config: GivenConfig) -> Config:
    if config is None:
        return parse_config({})
    if isinstance(config, str | os.PathLike):
        return parse_config(read_document(config), os.fspath(config))
    if isinstance(config, Mapping):
        return parse_config(dict(config), "config")
    if isinstance(config, DebuggerHookConfig):
        return parse_config(debug_document(config), "config")
    raise ConfigError(f"config is a {type(config).__name__}. Give a dict, a JSON file's path or a DebuggerHookConfig.")


def _check_writable(folder: str) -> None:
    """Fails before the training rather than after it, and creates nothing."""
    nearest = next(one for one in (Path(folder), *Path(folder).parents) if one.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        problem = "cannot be written" if nearest.is_dir() else "is a file"
        raise StoreError(f"Cannot record to {folder}: {nearest} {problem}. Give record() another path.")
