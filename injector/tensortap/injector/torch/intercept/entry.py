"""The patches through which the adapter hears from PyTorch."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from tensortap.injector.patches import patch
from tensortap.injector.session import Session
from tensortap.injector.torch import context, private
from tensortap.injector.torch.call_router import NOBODY, Args, CallRouter, Kwargs, Leave
from tensortap.injector.torch.intercept.existing import ExistingOptimizers
from tensortap.injector.torch.intercept.outside_steps import watch_script
from tensortap.injector.torch.intercept.tracker import Tracker
from tensortap.injector.torch.model.fresh_models import FreshModels
from tensortap.injector.torch.private import dynamo_callback, never_compiled, set_dynamo_callback
from tensortap.injector.torch.profiling import TorchProfiling
from tensortap.injector.torch.script.notes import ScriptNotes

Function = Callable[..., Any]


def attach(session: Session) -> ExitStack:
    # Its first use imports a module. Inside a profile, PyTorch 2.13 then reads a freed name, and whether that crashes
    # depends on what has reused the memory.
    with ExitStack() as undo:
        with torch.profiler.record_function("tensortap"):
            entry = _Entry(session, TorchProfiling(session, undo))
        patch(undo, nn.Module, "__call__", entry.router.wrap)
        patch(undo, torch.autograd, "backward", functools.partial(entry.passing_to, Tracker.backward))
        patch(undo, Optimizer, "__init__", entry.optimizer_init)
        patch(undo, Optimizer, "profile_hook_step", entry.step_wrapper)
        patch(undo, torch.amp.GradScaler, "scale", functools.partial(entry.passing_to, Tracker.scale))
        patch(undo, torch.amp.GradScaler, "step", functools.partial(entry.passing_to, Tracker.scaler_step))
        patch(undo, torch.amp.GradScaler, "unscale_", functools.partial(entry.passing_to, Tracker.unscale))
        for name in ("clip_grad_norm_", "clip_grad_value_"):
            clip = entry.passing_to(Tracker.clip, getattr(nn.utils, name))
            for module in (nn.utils, nn.utils.clip_grad):
                patch(undo, module, name, functools.partial(_instead, clip))
        entry.existing.attach(undo)
        watch_script(undo, session, entry.notes)
        private.watch_saved_tensor_hooks(undo)
        undo.callback(entry.stop)
        return undo.pop_all()


def _instead(replacement: Function, _: Function) -> Function:
    return replacement


@never_compiled
def _outside_dynamo(hear: Function, original: Function, args: Any, kwargs: Any) -> Any:
    """Runs our handler with Dynamo off, and the original function with Dynamo as it was."""
    callback = set_dynamo_callback(None)

    @never_compiled
    def run(*args: Any, **kwargs: Any) -> Any:
        set_dynamo_callback(callback)
        try:
            return original(*args, **kwargs)
        finally:
            set_dynamo_callback(None)

    try:
        return hear(run, args, kwargs)
    finally:
        set_dynamo_callback(callback)


def heard_by(hear: Function, original: Function) -> Function:
    """A wrapper that gives `hear` a function that runs the original, and the arguments."""

    @never_compiled
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(*args, **kwargs)
        if dynamo_callback() is None:
            return hear(original, args, kwargs)
        return _outside_dynamo(hear, original, args, kwargs)

    return wrapper


class _Entry:
    """Hands the patched calls to the current attempt's tracker.

    The tracker is made when the process first trains or runs a model, which a data loader's worker never does.

    Each attempt has a tracker of its own.
    """

    def __init__(self, session: Session, profiling: TorchProfiling) -> None:
        self._session = session
        self.router = CallRouter(self, profiling.clock)
        self.notes = ScriptNotes(profiling)
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self.existing = ExistingOptimizers(functools.partial(self.passing_to, Tracker.step), self.notes)
        self._fresh = FreshModels()
        self._tracker: Tracker | None = None
        self._stopped = False
        os.register_at_fork(after_in_child=self._forget)

    def stop(self) -> None:
        self._stopped = True
        self._tracker = None
        self.router.outer = NOBODY
        self.router.on_error = lambda error: None  # it would keep the tracker, and its copies of weights
        self._fresh = FreshModels()

    def _forget(self) -> None:
        self._tracker = self.router.inner = None
        self._fresh = FreshModels()

    def enter(self, module: nn.Module, args: Args, kwargs: Kwargs, /) -> Leave | None:
        if self._session.keras_is_running:
            return None
        if self._tracker is None and next(nn.Module.parameters(module), None) is None:
            return None
        tracker = self._tracker
        if tracker is None or self._fresh.may_begin or self.existing.are_waiting:
            tracker = self._current(module)
        return None if tracker is None else tracker.enter(module, args, kwargs)

    def _current(self, module: nn.Module | None) -> Tracker | None:
        return context.run_unobserved(self._start, module)  # type: ignore[no-any-return]

    def _start(self, module: nn.Module | None) -> Tracker | None:
        if self.existing.are_waiting and not self._stopped:
            self._session.recorder().guard("earlier optimizers", self.existing.hand_over, module, self._optimizers)
        if self._tracker is not None and self._fresh.may_begin and self._tracker.is_replaced_by(module):
            self._session.next_attempt()
            self._optimizers[:] = self._fresh.begin_attempt()
            self._tracker = None
        if self._tracker is None and torch.utils.data.get_worker_info() is not None:
            self.stop()
        if self._tracker is None and not self._stopped:
            recorder = self._session.recorder()
            shared = self.router, self._optimizers, self._fresh, self.notes
            self._tracker = recorder.guard("PyTorch", Tracker, recorder, *shared)
            if self._tracker is None:
                self.stop()
        return self._tracker

    def passing_to(self, method: Function, original: Function) -> Function:
        """A wrapper that hands the original and its arguments to a method of the tracker."""

        def hear(run: Function, args: Args, kwargs: Kwargs) -> Any:
            if self._session.keras_is_running:
                return run(*args, **kwargs)
            tracker = self._tracker
            if tracker is None or self._fresh.may_begin:
                tracker = self._current(None)
            return run(*args, **kwargs) if tracker is None else method(tracker, run, args, kwargs)

        return heard_by(hear, original)

    def step_wrapper(self, profile_hook_step: Function) -> Function:
        """Wraps each optimizer class's `step`, which PyTorch passes through here at the first instance."""
        return functools.wraps(profile_hook_step)(lambda step: self.passing_to(Tracker.step, profile_hook_step(step)))

    def optimizer_init(self, original: Function) -> Function:
        entry = self

        @never_compiled
        @functools.wraps(original)
        def __init__(self: Optimizer, *args: Any, **kwargs: Any) -> None:
            original(self, *args, **kwargs)
            if not is_dynamo_compiling():
                entry._optimizers.append(weakref.ref(self))
                entry._fresh.optimizers.append(weakref.ref(self))
                entry._fresh.may_begin = True

        return __init__
