"""The IPython extension. A kernel has one trial, in which each run of a cell that trains is an attempt."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensortap.core.errors import TensortapError
from tensortap.core.format.keys import INDEX, TENSORS
from tensortap.core.modes import ModeKeys
from tensortap.core.stores import is_s3, open_store
from tensortap.injector import console
from tensortap.sdk.recording import Recording


class _Cells:
    """Records every cell, since only running it shows whether it trains."""

    def __init__(self) -> None:
        self._path: str | None = None
        self._recording: Recording | None = None
        #: The cell that is being recorded. A magic such as `%%capture` runs another inside it.
        self._cell: object = None

    def begin(self, info: object = None) -> None:
        self._cell = self._cell or info
        if self._recording is None:
            recording = Recording(self._path, None)
            recording.begin(is_on_standby=True)
            console.is_quiet = True
            self._path = recording.path
            self._recording = recording

    def after_cell(self, result: Any) -> None:
        if self._cell is None or result is None or result.info is self._cell:
            self.end(getattr(result, "error_in_exec", None))

    def end(self, error: BaseException | None) -> None:
        recording = self._recording
        self._recording = None
        self._cell = None
        if recording is None:
            return
        try:
            has_recorded = recording.end(error)
        finally:
            console.is_quiet = False
        try:
            if has_recorded:
                self._conclude(recording)
        except (TensortapError, OSError) as problem:
            console.say(f"This cell has no verdict. {problem}")

    def _conclude(self, recording: Recording) -> None:
        from IPython.display import display

        from tensortap.trials import diagnose
        from tensortap.trials.verdict_display import AttemptDisplay

        trained = [trial for trial in recording.trials if _has_trained(trial)]
        for trial in trained:
            display(AttemptDisplay(trial.path, trial.attempt, diagnose(trial)))
        if not trained:
            _discard(recording)


def _has_trained(trial: Any) -> bool:
    """A NaN or a crash in the first step counts, though no step was finished."""
    is_in_training = any(not incident.facts.get("in_evaluation") for incident in trial.incidents())
    return bool(trial.step_count(ModeKeys.TRAIN)) or is_in_training


def _discard(recording: Recording) -> None:
    """Removes what a cell that only ran a model has written, so that the latest attempt stays one that trained."""
    store = open_store(recording.path)
    for stream in recording.streams:
        for folder in (INDEX, f"{TENSORS}/{stream}"):
            for key in store.list(folder):
                if key.startswith((f"{INDEX}/{stream}.", f"{TENSORS}/{stream}/")):
                    store.delete(key)
        if not is_s3(recording.path):
            for folder in (f"{TENSORS}/{stream}", TENSORS, INDEX, ""):
                with suppress(OSError):
                    os.rmdir(Path(recording.path, folder))


_loaded: dict[Any, _Cells] = {}


def load_ipython_extension(shell: Any) -> None:
    cells = _Cells()
    cells.begin()
    _loaded[shell] = cells
    shell.events.register("pre_run_cell", cells.begin)
    shell.events.register("post_run_cell", cells.after_cell)


def unload_ipython_extension(shell: Any) -> None:
    cells = _loaded.pop(shell)
    shell.events.unregister("pre_run_cell", cells.begin)
    shell.events.unregister("post_run_cell", cells.after_cell)
    cells.end(None)
