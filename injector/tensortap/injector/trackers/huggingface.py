"""Hugging Face's `Trainer`, and the trainers that are built on it."""

from __future__ import annotations

import sys
from contextlib import ExitStack
from typing import Any

from tensortap.injector.session import Session
from tensortap.injector.trackers.base import Tap

#: By default it has the time and the host in it.
_NO_SETTING = "logging_dir"


def attach(session: Session, module: str) -> ExitStack:
    tap = Tap(session, "transformers")

    def logs_of(handler: Any, args: Any, state: Any, control: Any, logs: Any, **_: Any) -> Any:
        return logs

    def on_log(*args: Any, **kwargs: Any) -> None:
        tap.log({name: value for name, value in logs_of(*args, **kwargs).items() if name != "learning_rate"})

    def on_train_begin(handler: Any, args: Any, *_: Any, **__: Any) -> None:
        names = [name for name in args.__dataclass_fields__ if name != _NO_SETTING and not name.startswith("_")]
        tap.settings("trainer", {name: _members(vars(args).get(name)) for name in names})

    with tap.undo:
        handler = sys.modules[module].CallbackHandler
        tap.forwarding(handler, "on_log", logs_of, on_log)
        tap.after(handler, "on_train_begin", on_train_begin)
        return tap.undo.pop_all()


def _members(value: Any) -> Any:
    return vars(value) if hasattr(type(value), "__dataclass_fields__") else value
