"""MLflow's client, in which `mlflow.log_metric` and the other functions end."""

from __future__ import annotations

import sys
from contextlib import ExitStack
from typing import Any

from tensortap.injector.session import Session
from tensortap.injector.trackers.base import Tap

#: MLflow's own monitor logs these, from a thread.
_SYSTEM = "system/"


def attach(session: Session, module: str) -> ExitStack:
    tap = Tap(session, "MLflow")

    def log_metric(
        client: Any, run_id: str, key: str, value: Any, timestamp: Any = None, step: Any = None, *_: Any, **__: Any
    ) -> None:
        if not key.startswith(_SYSTEM):
            tap.log({key: value}, step)

    def log_param(client: Any, run_id: str, key: str, value: Any, *_: Any, **__: Any) -> None:
        tap.settings("tracker", {key: value})

    def log_batch(client: Any, run_id: str, metrics: Any = (), params: Any = (), *_: Any, **__: Any) -> None:
        for metric in metrics:
            log_metric(client, run_id, metric.key, metric.value, step=metric.step)
        if params:
            tap.settings("tracker", {param.key: param.value for param in params})

    with tap.undo:
        client = sys.modules[module].MlflowClient
        tap.after(client, "log_metric", log_metric)
        tap.after(client, "log_param", log_param)
        tap.after(client, "log_batch", log_batch)
        return tap.undo.pop_all()
