"""The `SummaryWriter` of PyTorch and of tensorboardX."""

from __future__ import annotations

import sys
from contextlib import ExitStack
from typing import Any

from tensortap.injector.session import Session
from tensortap.injector.trackers.base import Tap

#: Lightning logs this with the hyperparameters, as -1.
_PLACEHOLDER = "hp_metric"


def attach(session: Session, module: str) -> ExitStack:
    tap = Tap(session, "TensorBoard")

    def add_scalar(writer: Any, tag: str, scalar_value: Any, global_step: Any = None, *_: Any, **__: Any) -> None:
        if tag != _PLACEHOLDER:
            tap.log({tag: scalar_value}, global_step)

    def add_scalars(
        writer: Any, main_tag: str, tag_scalar_dict: Any, global_step: Any = None, *_: Any, **__: Any
    ) -> None:
        tap.log({f"{main_tag}/{tag}": value for tag, value in tag_scalar_dict.items()}, global_step)

    with tap.undo:
        writer = sys.modules[module].SummaryWriter
        tap.after(writer, "add_scalar", add_scalar)
        tap.after(writer, "add_scalars", add_scalars)
        return tap.undo.pop_all()
