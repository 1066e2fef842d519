"""Lightning, as `lightning.pytorch` or as `pytorch_lightning`.

Its results are read where it keeps them, so they are recorded with any logger or none, and at every step.
"""

from __future__ import annotations

import sys
from contextlib import ExitStack
from typing import Any

from tensortap.injector.session import Session
from tensortap.injector.trackers.base import Tap

_ARGUMENTS = """max_epochs min_epochs max_steps min_steps precision accumulate_grad_batches gradient_clip_val
    gradient_clip_algorithm limit_train_batches limit_val_batches overfit_batches val_check_interval
    check_val_every_n_epoch num_devices num_nodes"""


def attach(session: Session, module: str) -> ExitStack:
    tap = Tap(session, "Lightning")
    is_sanity_check = False

    def on_batch_start(connector: Any, *_: Any, **__: Any) -> None:
        nonlocal is_sanity_check
        is_sanity_check = connector.trainer.sanity_checking

    def on_log(results: Any, key: str, *_: Any, **__: Any) -> None:
        metric = results[key]
        if metric.meta.on_step and not is_sanity_check:
            tap.log({results._forked_name(metric, True)[1]: metric._forward_cache})

    def on_epoch_end(connector: Any) -> None:
        results = connector.trainer._results
        for metric in () if connector.trainer.sanity_checking else results.values():
            if metric.meta.on_epoch and not metric.has_reset:
                tap.log({results._forked_name(metric, False)[1]: metric._computed})

    def on_fit_start(loop: Any) -> None:
        trainer = loop.trainer
        tap.settings("trainer", {name: getattr(trainer, name, None) for name in _ARGUMENTS.split()})
        for name, owner in {"hparams": trainer.lightning_module, "data": trainer.datamodule}.items():
            if isinstance(hparams := getattr(owner, "_hparams", None), dict) and hparams:
                tap.settings("trainer", {name: hparams})

    with tap.undo:
        package = module.removesuffix(".trainer.trainer")
        connectors = f"{package}.trainer.connectors.logger_connector"
        connector = sys.modules[f"{connectors}.logger_connector"]._LoggerConnector
        tap.after(sys.modules[f"{connectors}.result"]._ResultCollection, "update_metrics", on_log)
        tap.after(connector, "on_batch_start", on_batch_start)
        tap.after(connector, "on_epoch_end", on_epoch_end)
        tap.forwarding(connector, "log_metrics", lambda _, metrics, step=None: metrics)
        tap.after(sys.modules[f"{package}.loops.fit_loop"]._FitLoop, "on_run_start", on_fit_start)
        return tap.undo.pop_all()
