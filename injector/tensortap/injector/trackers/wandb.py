"""Weights & Biases: what a run logs, and its config."""

from __future__ import annotations

import sys
from contextlib import ExitStack
from typing import Any

from tensortap.injector.session import Session
from tensortap.injector.trackers.base import Tap


def attach(session: Session, module: str) -> ExitStack:
    tap = Tap(session, "W&B")
    wandb = sys.modules[module]

    def log(run: Any, data: Any, step: Any = None, *_: Any, **__: Any) -> None:
        tap.log(_public(data), step)

    def read_config() -> None:
        if wandb.run is not None:
            tap.settings("tracker", _public(wandb.run.config.as_dict()))

    with tap.undo:
        # Not `Run.log`: the function `wandb.log` is that method as it was when the run began.
        tap.after(sys.modules["wandb.sdk.wandb_run"].Run, "_log", log)
        if disabled := sys.modules.get("wandb.sdk.lib.noop_run"):
            tap.after(disabled.NoopRun, "log", log)
        tap.read_at_first_step(read_config)
        return tap.undo.pop_all()


def _public(values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if not str(name).startswith("_")}
