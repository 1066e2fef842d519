"""Turns injection on. tensortap.pth calls `start` when the environment points to a config.

Nothing heavy is imported until the script imports a framework. Even NumPy must wait: a script may set its thread count
first.
"""

from __future__ import annotations

import atexit
import os
import sys

from tensortap.core import environment
from tensortap.injector import exit_status
from tensortap.injector.origin import Origin
from tensortap.injector.seeds import SeedPatches
from tensortap.injector.watcher import ImportWatcher

ADAPTERS = {
    "torch": "tensortap.injector.torch:attach",
    "tensorflow": "tensortap.injector.tensorflow:attach",
    "keras": "tensortap.injector.keras:attach",
    "tf_keras": "tensortap.injector.keras:attach_tf_keras",
    "mxnet": "tensortap.injector.mxnet:attach",
    "jax": "tensortap.injector.jax:attach",
    "optax": "tensortap.injector.jax:attach_optax",
    "xgboost": "tensortap.injector.xgboost:attach",
    "lightgbm": "tensortap.injector.lightgbm:attach",
}
#: Trainers and trackers, by the module that has what is patched, each with its module in `trackers`.
LIBRARIES = {
    "transformers.trainer_callback": "huggingface",
    "lightning.pytorch.trainer.trainer": "lightning",
    "pytorch_lightning.trainer.trainer": "lightning",
    "keras": "keras",
    "tf_keras": "keras",
    "torch.utils.tensorboard.writer": "tensorboard",
    "tensorboardX.writer": "tensorboard",
    "wandb": "wandb",
    "mlflow.tracking.client": "mlflow",
    "sys": "printed",
}
RAY_MODULES = (
    "ray._private.worker",
    "ray.train.v2._internal.execution.worker_group.worker",
    "ray.tune.trainable.trainable",
)
_NO = ("0", "false", "no", "off")
_injection: _Injection | None = None


def is_turned_off() -> bool:
    disabled = os.environ.get(environment.DISABLE, "").strip().lower() not in ("", *_NO)
    return disabled or os.environ.get(environment.USE_SMDEBUG, "").strip().lower() in _NO


def injected_origin() -> Origin | None:
    """The launch, if injection is on in this process."""
    return None if _injection is None else _injection.origin


def start() -> None:
    """Waits for the script to import a framework. A .pth file in a virtual environment calls this twice."""
    global _injection
    if is_turned_off() or _injection is not None:
        return
    exit_status.watch()
    injection = _injection = _Injection(Origin.of_this_process())
    SeedPatches().install()
    ImportWatcher(ADAPTERS, injection.attach).install()
    ImportWatcher(LIBRARIES, injection.follow).install()
    ImportWatcher(["smdebug"], _warn_if_shadowed).install()
    ImportWatcher(RAY_MODULES, _follow_ray).install()
    # Registered before the script can register anything, so it runs after the script's own exit handlers.
    atexit.register(injection.finish)


def _warn_if_shadowed(name: str) -> None:
    from tensortap.core.smdebug_conflict import warn_if_shadowed

    warn_if_shadowed()


def _reraise_if_from_handler(error: Exception) -> None:
    from tensortap.injector.signal_handlers import reraise_if_from_handler

    reraise_if_from_handler(error)


def _follow_ray(module: str) -> None:
    from tensortap.injector import ray_workers

    ray_workers.attach(module)


class _Injection:
    def __init__(self, origin: Origin) -> None:
        self.origin = origin
        self._attached = False
        #: These wait for a framework. A launcher may import a tracker too, and must stay untouched.
        self._libraries: list[str] = []

    def attach(self, framework: str) -> None:
        self._attached = True
        self._patch(framework)

    def follow(self, library: str) -> None:
        self._libraries.append(library)
        if self._attached:
            self._patch(None)

    def _patch(self, framework: str | None) -> None:
        try:
            from tensortap.injector import session

            if framework is not None:
                session.attach(self.origin, framework, ADAPTERS[framework])
            while self._libraries:
                library = self._libraries.pop(0)
                session.follow(self.origin, library, LIBRARIES[library])
        except Exception as error:
            _reraise_if_from_handler(error)
            print(f"tensortap: cannot record this run: {error!r}. Training goes on.", file=sys.stderr)

    def finish(self) -> None:
        ours = any(f"tensortap.{part}" in sys.modules for part in ("sdk", "containers", "trials"))
        report_if_empty = self.origin.speaks_for_the_run() and (self._attached or not ours)
        if self._attached or report_if_empty:
            try:
                from tensortap.injector import session

                session.finish(self.origin, report_if_empty)
            except Exception as error:
                print(f"tensortap: cannot finish the trial: {error!r}.", file=sys.stderr)
