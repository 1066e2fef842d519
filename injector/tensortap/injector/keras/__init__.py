"""The adapter for Keras 3, on each of its back ends, and for Keras 2, as tf-keras or as TensorFlow 2.15 has it."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

from tensortap.injector.graph.scope import Scope
from tensortap.injector.keras.backend import load_backend
from tensortap.injector.keras.calls import CallPatches
from tensortap.injector.keras.optimizers import OptimizerPatches
from tensortap.injector.keras.steps import MODES, StepPatches
from tensortap.injector.patches import patch
from tensortap.injector.session import Session


def attach(session: Session) -> ExitStack:
    return _attach(session, sys.modules["keras"])


def attach_tf_keras(session: Session) -> ExitStack:
    return _attach(session, sys.modules["tf_keras"])


def _attach(session: Session, keras: Any) -> ExitStack:
    with ExitStack() as undo:
        scope = Scope.of(session, undo)
        if (backend := load_backend(keras.backend.backend(), session, scope, undo)) is None:
            return undo.pop_all()
        calls = CallPatches(scope, backend)
        steps = StepPatches(session, scope, backend)
        if session.is_temporary:
            undo.callback(steps.release_models)
        optimizers = OptimizerPatches(scope, backend)

        def wrap(classes: Iterable[type], name: str, wrapper: Callable[[Any], Any]) -> None:
            for owner in {next(base for base in one.__mro__ if name in vars(base)) for one in classes}:
                patch(undo, owner, name, wrapper)

        wrap([keras.layers.Layer], "__call__", calls.layer)
        wrap([keras.losses.Loss], "__call__", calls.loss)
        for mode in MODES:
            wrap([keras.Model], f"make_{mode}_function", functools.partial(steps.make_function, mode))
            wrap([keras.callbacks.CallbackList], f"on_{mode}_end", functools.partial(steps.end, mode))
        for mode in ("train", "test"):
            wrap([keras.callbacks.CallbackList], f"on_{mode}_batch_end", functools.partial(steps.batch_end, mode))
        wrap([keras.callbacks.CallbackList], "on_epoch_begin", steps.epoch_begin)
        if hasattr(keras.optimizers.Optimizer, "apply"):
            classes = [keras.optimizers.Optimizer, keras.optimizers.LossScaleOptimizer]
            wrap(classes, "apply", optimizers.apply)
            if keras.backend.backend() == "jax":
                wrap([keras.layers.Layer], "stateless_call", functools.partial(calls.layer, stateless=True))
                wrap(classes, "stateless_apply", functools.partial(optimizers.stateless_apply, keras.StatelessScope))
            wrap(classes, "scale_loss", optimizers.scale_loss)
            wrap([keras.optimizers.Optimizer], "_get_current_learning_rate", optimizers.current_rate)
        else:
            scaling = keras.mixed_precision.LossScaleOptimizer.__subclasses__()
            classes = [keras.optimizers.Optimizer, keras.optimizers.legacy.Optimizer, *scaling]
            wrap(classes, "apply_gradients", optimizers.apply_gradients)
            wrap(scaling, "get_scaled_loss", optimizers.scale_loss)
            wrap([keras.optimizers.legacy.Optimizer], "_decayed_lr", optimizers.current_rate)
        return undo.pop_all()
