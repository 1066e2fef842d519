"""Runs the script's calls of modules, `backward` and `step`, and tells the rest of the adapter about them.

The script's own code always runs outside the failure boundary, and exactly once.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from tensortap.injector.recording.recorder import Recorder
from tensortap.injector.torch import context
from tensortap.injector.torch.activations import Activations
from tensortap.injector.torch.calls import Call
from tensortap.injector.torch.last_step import LastStep
from tensortap.injector.torch.losses import is_loss_module
from tensortap.injector.torch.nonfinite import NonFiniteWatch
from tensortap.injector.torch.ops import TorchOps
from tensortap.injector.torch.optimizers import Lanes
from tensortap.injector.torch.replay import CannotReplay, replaying
from tensortap.injector.torch.scaling import Scaling
from tensortap.injector.torch.shadow import Shadow
from tensortap.injector.torch.switch import Switch
from tensortap.injector.torch.training import Training

_FORWARD, _TRAINING = "calls of models", "training steps"


class Tracker:
    """It follows one thread at a time: the one that trains."""

    def __init__(self, recorder: Recorder, switch: Switch, optimizers: list[weakref.ref[Optimizer]]) -> None:
        self._recorder, self._switch, self._guard = recorder, switch, recorder.guard
        recorder.locate = context.rank_and_size
        ops = TorchOps()
        self._lanes = Lanes(recorder, optimizers)
        self._training = training = Training(recorder, self._lanes, ops)
        self._forward = training.forward
        shadow = Shadow()
        training.listen(NonFiniteWatch(recorder, training, self._lanes, switch, shadow, ops))
        training.listen(shadow)
        training.listen(LastStep(recorder, training.reader, shadow, ops))
        self._thread, self._thread_id = threading.current_thread(), threading.get_ident()
        self._trained = self._in_step = False
        self._updates = 0
        recorder.before_close.append(self._finish)

    def call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """An outermost call of a module."""
        run = self._switch.run
        if not self._follows(False):
            return run(module, *args, **kwargs)
        call = self._guard(_FORWARD, self._begin, module, args, kwargs)
        if call is None:
            return run(module, *args, **kwargs)
        if isinstance(call, str):
            output = self._switch.unwatched(module, args, kwargs)
            self._guard("loss modules", self._hidden, self._forward.loss, call, (args, kwargs), output)
            return output
        if (observer := self._forward.observer(call)) is None:
            output = self._switch.unwatched(module, args, kwargs)
        else:
            output = self._switch.watched(
                module, args, kwargs, _Guarded(observer, self._recorder), self._lanes.models.known, self._inner_loss
            )
            self._guard("activations", self._complete, call, observer, module, args, kwargs)
        self._guard(_FORWARD, self._hidden, self._forward.end, call, module, output)
        return output

    def backward(self, tensors: Any, run: Callable[[], None]) -> None:
        forward = self._forward
        if forward.in_backward or not self._follows(True) or self._training.is_repeating():
            return run()
        root = tensors[0] if isinstance(tensors, tuple | list) and len(tensors) == 1 else tensors
        root = root if isinstance(root, torch.Tensor) else None
        self._guard(_TRAINING, self._hidden, self._training.before_backward, root)
        # Checkpointing runs layers again in here; those are no new calls.
        handler, self._switch.handler, forward.in_backward = self._switch.handler, None, True
        try:
            run()
        finally:
            self._switch.handler, forward.in_backward = handler, False
        self._guard(_TRAINING, self._hidden, self._training.after_backward, root)
        return None

    def step(self, optimizer: Optimizer, has_closure: bool, run: Callable[[], Any]) -> Any:
        if self._in_step or not self._follows(True):  # a subclass or a wrapper calls another `step` inside its own
            return run()
        self._guard(_TRAINING, self._hidden, self._training.before_update, optimizer, has_closure)
        self._in_step, self._updates = True, self._updates + 1
        try:
            return run()
        finally:
            self._in_step = False
            self._guard(_TRAINING, self._hidden, self._training.after_update, False)

    def scaler_step(self, optimizer: Optimizer, run: Callable[[], Any]) -> Any:
        """An update that a GradScaler skips is a step too, though the optimizer never hears of it."""
        updates = self._updates
        result = run()
        if self._updates == updates and not self._in_step and self._follows(True):
            self._guard(_TRAINING, self._hidden, self._training.before_update, optimizer, False)
            self._guard(_TRAINING, self._hidden, self._training.after_update, True)
        return result

    def scaled(self, scaler: torch.amp.GradScaler, loss: Any, scaled: Any) -> None:
        if self._follows(True):
            self._training.scaling = self._guard("the loss scale", Scaling, scaler, loss, scaled)

    def _follows(self, trains: bool) -> bool:
        if threading.get_ident() != self._thread_id:
            busy = self._in_step or self._switch.handler is None or self._forward.in_backward
            if busy or (self._trained and not trains and self._thread.is_alive()):
                return False
            self._thread, self._thread_id = threading.current_thread(), threading.get_ident()
        self._trained |= trains
        self._forward.watch.stop()
        return not context.is_tracing()

    def _begin(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | str | None:
        """A call of a model, the name of a loss, or None for a module that is neither."""
        if is_loss_module(module):
            return type(module).__name__
        if self._training.is_repeating() or (layer := self._lanes.models.locate(module)) is None:
            return None
        with context.unobserved():
            self._lanes.keep_current()
            self._training.check_for_update_by_hand()
            return self._forward.begin(layer, module, args, kwargs)

    def _inner_loss(self, module: nn.Module, arguments: Any, output: Any) -> None:
        self._guard("loss modules", self._hidden, self._forward.loss, type(module).__name__, arguments, output)

    def _complete(
        self, call: Call, seen: Activations, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        """Gets the activations that a watched call did not show, or says why they are absent."""
        inner = call.layer.module()
        if seen.draft is None or inner is None or not (call.callee.compiled or seen.saw_no_layer_of(inner)):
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

    @staticmethod
    def _hidden(work: Callable[..., None], *args: Any) -> None:
        with context.unobserved():
            work(*args)

    def _finish(self) -> None:
        self._forward.watch.stop()
        self._switch.handler = None
        self._guard(_TRAINING, self._hidden, self._training.finish)


class _Guarded:
    def __init__(self, observer: Activations, recorder: Recorder) -> None:
        self._observer, self._guard = observer, recorder.guard

    def enter(self, *details: Any) -> None:
        self._guard("activations", self._observer.enter, *details)

    def leave(self, *details: Any) -> None:
        self._guard("activations", self._observer.leave, *details)
