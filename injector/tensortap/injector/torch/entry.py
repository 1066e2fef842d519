"""The patches through which the adapter hears from PyTorch.

`Module.__call__` is wrapped once and for good, rather than given global hooks on the steps that are saved. Dynamo
guards on those hooks, so adding and removing them would recompile, and they do not see keyword arguments on the way
in. Dynamo treats our wrapper as PyTorch's own `__call__`, and TorchScript compiles `forward`, so neither meets it.
"""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch._C._dynamo.eval_frame import get_eval_frame_callback, set_eval_frame
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from tensortap.injector.patches import patch
from tensortap.injector.session import Session
from tensortap.injector.torch.context import never_compiled
from tensortap.injector.torch.switch import Switch
from tensortap.injector.torch.tracker import Tracker

Function = Callable[..., Any]


def attach(session: Session) -> ExitStack:
    entry = _Entry(session)
    with ExitStack() as undo:
        patch(undo, nn.Module, "__call__", entry.module_call)
        patch(undo, torch.autograd, "backward", functools.partial(entry.passing_to, Tracker.backward))
        patch(undo, Optimizer, "__init__", entry.optimizer_init)
        patch(undo, Optimizer, "profile_hook_step", entry.step_wrapper)
        patch(undo, torch.amp.GradScaler, "scale", functools.partial(entry.passing_to, Tracker.scale))
        patch(undo, torch.amp.GradScaler, "step", functools.partial(entry.passing_to, Tracker.scaler_step))
        undo.callback(entry.stop)
        return undo.pop_all()


@never_compiled
def _outside_dynamo(hear: Function, original: Function, args: Any, kwargs: Any) -> Any:
    """In a compiled function, Dynamo compiles every frame that runs. Ours must not be; the original's must still be."""
    callback = set_eval_frame(None)

    @never_compiled
    def run(*args: Any, **kwargs: Any) -> Any:
        set_eval_frame(callback)
        try:
            return original(*args, **kwargs)
        finally:
            set_eval_frame(None)

    try:
        return hear(run, args, kwargs)
    finally:
        set_eval_frame(callback)


def heard_by(hear: Function, original: Function) -> Function:
    """A wrapper that gives `hear` a function that runs the original, and the arguments."""

    @never_compiled
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(*args, **kwargs)
        if get_eval_frame_callback() is None:
            return hear(original, args, kwargs)
        return _outside_dynamo(hear, original, args, kwargs)

    return wrapper


class _Entry:
    """The tracker is made when the process first trains or runs a model, which a data loader's worker never does."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._switch = Switch(nn.Module.__call__)
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self._tracker: Tracker | None = None
        self._stopped = False
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def stop(self) -> None:
        self._stopped, self._tracker, self._switch.handler = True, None, None

    def _reset(self) -> None:
        self._tracker, self._switch.handler = None, None if self._stopped else self._first_call

    def _start(self) -> Tracker | None:
        if torch.utils.data.get_worker_info() is not None:
            self.stop()
        if self._tracker is None and not self._stopped:
            recorder = self._session.recorder()
            self._tracker = recorder.guard("PyTorch", Tracker, recorder, self._switch, self._optimizers)
            self._switch.handler = self._tracker.call if self._tracker else None
        return self._tracker

    def _first_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if next(nn.Module.parameters(module), None) is not None and (tracker := self._start()):
            return tracker.call(module, args, kwargs)
        return self._switch.run(module, *args, **kwargs)

    def module_call(self, original: Function) -> Function:
        switch, session = self._switch, self._session

        @never_compiled
        @functools.wraps(original)
        def __call__(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or switch.handler is None or get_eval_frame_callback() is not None:
                return original(self, *args, **kwargs)
            if session.keras_is_running:
                return original(self, *args, **kwargs)
            return switch.handler(self, args, kwargs)

        return __call__

    def passing_to(self, method: Function, original: Function) -> Function:
        """A wrapper that hands the original and its arguments to a method of the tracker."""

        def hear(run: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            tracker = None if self._session.keras_is_running else self._tracker or self._start()
            return run(*args, **kwargs) if tracker is None else method(tracker, run, args, kwargs)

        return heard_by(hear, original)

    def step_wrapper(self, profile_hook_step: Function) -> Function:
        """PyTorch passes each optimizer class's `step` through this, when the class is first instantiated."""
        return functools.wraps(profile_hook_step)(lambda step: self.passing_to(Tracker.step, profile_hook_step(step)))

    def optimizer_init(self, original: Function) -> Function:
        optimizers = self._optimizers

        @never_compiled
        @functools.wraps(original)
        def __init__(self: Optimizer, *args: Any, **kwargs: Any) -> None:
            original(self, *args, **kwargs)
            if not is_dynamo_compiling():
                optimizers.append(weakref.ref(self))

        return __init__
