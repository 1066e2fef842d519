"""The logs of each epoch of Keras's `fit`, and its arguments."""

from __future__ import annotations

import sys
import traceback
from contextlib import ExitStack
from typing import Any

from tensortap.injector.session import Session
from tensortap.injector.trackers.base import Tap

_ARGUMENTS = "batch_size epochs initial_epoch steps_per_epoch validation_split shuffle class_weight"


def attach(session: Session, module: str) -> ExitStack:
    tap = Tap(session, "Keras")

    def logs_of(callbacks: Any, epoch: Any, logs: Any = None) -> Any:
        return logs

    def on_history(*args: Any, **kwargs: Any) -> None:
        """`History` gets the logs as numbers on the host, with what the script's callbacks have added."""
        logs = logs_of(*args, **kwargs) or {}
        tap.log({name: value for name, value in logs.items() if name not in ("lr", "learning_rate")}, is_trainers=True)

    def on_train_begin(*_: Any, **__: Any) -> None:
        """Reads the arguments from the frame of `fit`, which subclasses and other libraries may wrap."""
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == "fit")
        if (fit := next(frames, None)) is not None:
            tap.settings("trainer", {name: fit.f_locals.get(name) for name in _ARGUMENTS.split()})

    with tap.undo:
        callbacks = sys.modules[module].callbacks
        tap.forwarding(callbacks.CallbackList, "on_epoch_end", logs_of)
        tap.after(callbacks.History, "on_epoch_end", on_history)
        tap.after(callbacks.CallbackList, "on_train_begin", on_train_begin)
        return tap.undo.pop_all()
