"""Runs the script's calls of modules, `backward` and `step`, and tells the rest of the adapter about them.

The script's own code always runs outside the failure boundary, and exactly once.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from threading import current_thread, get_ident
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from tensortap.core.modes import ModeKeys
from tensortap.injector.recording.recorder import Recorder
from tensortap.injector.torch import context, probes
from tensortap.injector.torch.activations import Activations
from tensortap.injector.torch.calls import Call
from tensortap.injector.torch.discovery import is_loss_module
from tensortap.injector.torch.last_step import LastStep
from tensortap.injector.torch.nonfinite import NonFiniteWatch
from tensortap.injector.torch.ops import TorchOps
from tensortap.injector.torch.optimizers import Lanes
from tensortap.injector.torch.replay import CannotReplay, replaying
from tensortap.injector.torch.routine import Routine
from tensortap.injector.torch.scaling import Scaling
from tensortap.injector.torch.shadow import Shadow
from tensortap.injector.torch.switch import Args, Guard, Kwargs, Switch
from tensortap.injector.torch.training import Training

_FORWARD, _LOSSES = "calls of models", "loss modules"


class Tracker:
    """It follows one thread at a time: the one that trains."""

    def __init__(self, recorder: Recorder, switch: Switch, optimizers: list[weakref.ref[Optimizer]]) -> None:
        self._recorder, self._switch = recorder, switch
        self._guard_unobserved: Guard = partial(context.run_unobserved, recorder.guard)
        recorder.locate = context.rank_and_size
        ops = TorchOps()
        self._lanes = Lanes(recorder, optimizers)
        self._training = training = Training(recorder, self._lanes, ops)
        self._forward = training.forward
        self._routine = Routine(recorder, training, self._lanes, switch, ops, self.call)
        shadow = Shadow()
        training.listen(NonFiniteWatch(recorder, training, self._lanes, switch, shadow, ops))
        training.listen(shadow)
        training.listen(LastStep(recorder, training, self._lanes, shadow, ops))
        for listener in probes.listeners(recorder, self._lanes):
            training.listen(listener)
        self._thread, self._thread_id = current_thread(), get_ident()
        self._trained = self._in_step = self._stepped = False
        recorder.before_close.append(self._finish)
        recorder.under_way = self._under_way

    def call(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        """An outermost call of a module."""
        switch, forward = self._switch, self._forward
        if (guard := self._enter(False)) is None:
            return switch.run(module, *args, **kwargs)
        call = guard(_FORWARD, self._begin, module, args, kwargs)
        if call is None:
            return switch.run(module, *args, **kwargs)
        if isinstance(call, str):
            output = switch.unwatched(module, args, kwargs)
            guard(_LOSSES, forward.loss, call, (args, kwargs) if kwargs else args, output)
            return output
        if (observer := forward.observer(call)) is None:
            output = switch.unwatched(module, args, kwargs)
        else:
            known = self._lanes.models.known
            output = switch.watched(module, args, kwargs, observer, known, self._inner_loss, self._recorder.guard)
            self._recorder.guard("activations", self._complete, call, observer, module, args, kwargs)
        guard(_FORWARD, forward.end, call, module, output)
        return output

    def backward(self, run: Callable[..., None], args: Args, kwargs: Kwargs) -> None:
        switch, forward, training = self._switch, self._forward, self._training
        if forward.in_backward or (self._in_step and training.is_repeating()):
            return run(*args, **kwargs)
        root = args[0] if args else kwargs.get("tensors")
        if not isinstance(root, torch.Tensor):
            root = root[0] if isinstance(root, tuple | list) and len(root) == 1 else None
            root = root if isinstance(root, torch.Tensor) else None
        guard: Guard | None
        after: tuple[Any, ...]
        if (pattern := self._routine.pattern) and self._routine.takes_backward(pattern, root):
            guard, after = self._recorder.guard, (self._routine.after_backward, pattern, root)
        elif (guard := self._enter(True)) is not None:
            guard(Training.part, training.before_backward, root)
            after = training.after_backward, root, None
        else:
            return run(*args, **kwargs)
        # Checkpointing runs layers again in here; those are no new calls.
        handler, switch.handler, forward.in_backward = switch.handler, None, True
        try:
            run(*args, **kwargs)
        finally:
            switch.handler, forward.in_backward = handler, False
        guard(Training.part, *after)
        return None

    def step(self, run: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        pattern = self._routine.pattern if len(args) == 1 and not kwargs else None
        if pattern is not None and self._recorder.guard(Training.part, self._routine.update, pattern, args[0]):
            return self._run_step(run, args, kwargs)
        # A subclass or a wrapper calls another `step` inside its own.
        if self._in_step or not args or (guard := self._enter(True)) is None:
            return run(*args, **kwargs)
        has_closure = bool(len(args) > 1 or kwargs) and any(map(callable, (*args[1:], *kwargs.values())))
        guard(Training.part, self._training.before_update, args[0], has_closure)
        try:
            return self._run_step(run, args, kwargs)
        finally:
            guard(Training.part, self._training.after_update, False)
            guard(Training.part, self._routine.consider)

    def scaler_step(self, run: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """An update that a GradScaler skips is a step too, though the optimizer never hears of it."""
        self._stepped = False
        result = run(*args, **kwargs)
        if not (self._stepped or self._in_step) and args[0].is_enabled() and (guard := self._enter(True)):
            guard(Training.part, self._training.before_update, args[1] if len(args) > 1 else kwargs["optimizer"], False)
            guard(Training.part, self._training.after_update, True)
        return result

    def scale(self, run: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        scaled = run(*args, **kwargs)
        if args[0].is_enabled() and (guard := self._enter(True)):
            loss = args[1] if len(args) > 1 else kwargs["outputs"]
            self._training.scaling = guard("the loss scale", Scaling, args[0], loss, scaled)
        return scaled

    def _run_step(self, run: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        self._in_step, self._stepped = True, True
        try:
            return run(*args, **kwargs)
        finally:
            self._in_step = False

    def _enter(self, trains: bool) -> Guard | None:
        """The failure boundary to do our work in, or None if this call is not ours to follow."""
        if get_ident() != self._thread_id:
            busy = self._in_step or self._switch.handler is None or self._forward.in_backward
            if busy or (self._trained and not trains and self._thread.is_alive()):
                return None
            self._thread, self._thread_id = current_thread(), get_ident()
        self._trained |= trains
        if self._forward.watch.events_left:
            self._forward.watch.stop()
        if self._routine.pattern is not None and not context.is_tracing():
            self._guard_unobserved(Training.part, self._routine.stand_aside)
        if context.is_ordinary():
            return self._recorder.guard
        return None if context.is_tracing() else self._guard_unobserved

    def _begin(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Call | str | None:
        """A call of a model, the name of a loss, or None for a module that is neither."""
        training = self._training
        if self._in_step and training.is_repeating():
            return None
        if is_loss_module(module):
            return type(module).__name__
        if (layer := self._lanes.models.locate(module)) is None:
            return None
        self._lanes.keep_current()
        training.check_for_update_by_hand()
        return self._forward.begin(layer, module, args, kwargs, training.due)

    def _inner_loss(self, module: nn.Module, arguments: Any, output: Any) -> None:
        self._guard_unobserved(_LOSSES, self._forward.loss, type(module).__name__, arguments, output)

    def _complete(self, call: Call, seen: Activations, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        """Gets the activations that a watched call did not show, or says why they are absent."""
        inner = call.layer.module()
        if seen.draft is None or inner is None:
            return
        call.callee.shows_its_layers = not (call.callee.compiled or seen.saw_no_layer_of(inner))
        if call.callee.shows_its_layers:
            return
        what = f"Activations inside {call.layer.stem}"
        if isinstance(inner, torch.jit.ScriptModule) or isinstance(module, nn.DataParallel):
            self._recorder.gap(what, "Its layers run in TorchScript or on DataParallel's copies, out of our sight.")
        elif not self._recorder.options.replay_activations:
            reason = (
                "Watching compiled layers would change their graph. Set replay_activations to get them from a replay."
            )
            self._recorder.gap(what, reason if context.has_compiled() else "It calls none of its layers as modules.")
        else:
            try:
                with replaying(inner, call.circumstances, args, kwargs) as (args, kwargs), torch.no_grad():
                    self._switch.watched(inner, args, kwargs, seen.for_replay(), self._lanes.models.known)
            except CannotReplay as error:
                self._recorder.gap(what, str(error))

    def _under_way(self) -> ModeKeys | None:
        """The mode of a step that has had its forward pass, and is not counted yet."""
        pending = self._forward.pending
        if pending and not (pending[-1].with_grad and pending[-1].training):
            return None if self._training.phase.backwards else ModeKeys.EVAL
        return ModeKeys.TRAIN if pending or self._training.phase.backwards or self._routine.is_in_step else None

    def _finish(self) -> None:
        self._forward.watch.stop()
        self._switch.handler = None
        self._guard_unobserved(Training.part, self._routine.stand_aside)
        self._guard_unobserved(Training.part, self._training.finish)
