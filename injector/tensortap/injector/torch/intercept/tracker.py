"""Follows the script's calls of modules, `backward` and `step`, and tells the rest of the adapter about them.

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
from tensortap.injector.monitors.builtin import monitors_for
from tensortap.injector.monitors.spikes import Spikes
from tensortap.injector.profiling import clock as phases
from tensortap.injector.recording.lineage import MOST_ATTEMPTS
from tensortap.injector.recording.recorder import Recorder
from tensortap.injector.torch import context, private
from tensortap.injector.torch.call_router import NOBODY, Args, CallRouter, Kwargs, Leave
from tensortap.injector.torch.incidents.crash import Crashes
from tensortap.injector.torch.incidents.investigation import Investigation
from tensortap.injector.torch.incidents.replay import CannotReplay, replaying
from tensortap.injector.torch.incidents.skipped_steps import SkippedSteps
from tensortap.injector.torch.incidents.spike import SpikeEvidence
from tensortap.injector.torch.incidents.step_check import StepCheck
from tensortap.injector.torch.model.discovery import is_loss_module
from tensortap.injector.torch.model.fresh_models import FreshModels
from tensortap.injector.torch.model.models import Model
from tensortap.injector.torch.model.optimizers import Optimizers
from tensortap.injector.torch.probes.all_probes import add_probes
from tensortap.injector.torch.probes.loop import Loop
from tensortap.injector.torch.script.notes import ScriptNotes
from tensortap.injector.torch.steps.activations import Activations, Guard, LayerCalls
from tensortap.injector.torch.steps.calls import Call
from tensortap.injector.torch.steps.last_step import LastStep
from tensortap.injector.torch.steps.scaling import Scaling
from tensortap.injector.torch.steps.training import Training
from tensortap.injector.torch.steps.weight_backup import WeightBackup
from tensortap.injector.torch.tensors.ops import TorchOps

_FORWARD = "calls of models"
_LOSSES = "loss modules"


class Tracker:
    """Follows one attempt's training, on one thread at a time: the one that trains."""

    def __init__(
        self,
        recorder: Recorder,
        router: CallRouter,
        created: list[weakref.ref[Optimizer]],
        fresh: FreshModels,
        notes: ScriptNotes,
    ) -> None:
        self._recorder = recorder
        self._router = router
        self._profiling = notes.profiling
        self._clock = router.clock
        self._is_evaluating = self._has_peers = False
        self._fresh = fresh
        self._guard_unobserved: Guard = partial(context.run_unobserved, recorder.guard)
        recorder.locate = context.rank_and_size
        for feature, name in private.missing.items():
            recorder.gap(feature, f"It needs {name}, which PyTorch {torch.__version__} does not have.")
        ops = TorchOps()
        self._optimizers = optimizers = Optimizers(recorder, created)
        spikes = Spikes(recorder)
        monitors = monitors_for(recorder, ops, spikes)
        self._tell = monitors.tell
        self._training = training = Training(recorder, optimizers, ops, fresh, monitors)
        self._forward = training.forward
        self._backup = backup = WeightBackup()
        investigation = Investigation(recorder, training, optimizers, router, backup)
        spike_evidence = SpikeEvidence(training, optimizers.models, notes.loaders, spikes)
        check = StepCheck(monitors, training, optimizers, backup, investigation, spike_evidence)
        self._crashes = Crashes(recorder, monitors, training, optimizers.models, notes.loaders)
        router.on_error = partial(self._note_error, "forward")
        recorder.on_failure = partial(context.run_unobserved, self._crashes.save)
        self._skipped = SkippedSteps(recorder, training, check)
        monitors.add(check, backup, LastStep(recorder, training, optimizers, backup, ops))
        add_probes(Loop(recorder, monitors, training, optimizers, notes))
        optimizers.models.before_removal = self._release
        self._thread = current_thread()
        router.thread = self._clock.thread = get_ident()
        self._trained = self._in_step = self._stepped = self._finished = False
        recorder.before_close.append(self._finish)
        recorder.under_way = self._under_way

    def is_replaced_by(self, module: nn.Module | None) -> bool:
        """Whether the script is about to run a fresh model, which gets an attempt of its own."""
        if self._in_step or self._router.inner is not None or self._finished or context.is_tracing():
            return False
        if not self._recorder.guard(FreshModels.part, self._fresh.begins, module, self._optimizers.models):
            return False
        if not self._fresh.has_room:
            reason = f"The script has trained {MOST_ATTEMPTS} fresh models. Further ones go on in this attempt."
            self._recorder.gap("An attempt for each model", reason)
        return self._fresh.has_room

    def enter(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Leave | None:
        """Handles a call of a module that the script makes itself."""
        guard = self._enter(False)
        return None if guard is None else guard(_FORWARD, self._begin, guard, module, args, kwargs)

    def backward(self, run: Callable[..., None], args: Args, kwargs: Kwargs) -> None:
        router = self._router
        forward = self._forward
        training = self._training
        if forward.in_backward or (self._in_step and training.is_repeating()) or (guard := self._enter(True)) is None:
            return run(*args, **kwargs)
        root = args[0] if args else kwargs.get("tensors")
        if not isinstance(root, torch.Tensor):
            root = root[0] if isinstance(root, tuple | list) and len(root) == 1 else None
            root = root if isinstance(root, torch.Tensor) else None
        if training.phase.is_non_finite or forward.has_bad_loss:
            guard(SkippedSteps.part, self._skipped.check_backward, root)
        guard(Training.part, training.before_backward, root)
        if self._has_peers and root is not None:
            guard("the time of communication", self._profiling.time_communication, root)
        inner = router.inner
        phase = self._clock.switch(phases.BACKWARD)
        try:
            router.inner = NOBODY  # checkpointing runs layers again in here; those are no new calls
            forward.in_backward = True
            run(*args, **kwargs)
        except Exception as error:
            self._note_error("backward", error)
            raise
        finally:
            self._clock.switch(phase)
            router.inner = inner
            forward.in_backward = False
        guard(Training.part, training.after_backward, root)
        return None

    def step(self, run: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        # A subclass or a wrapper calls another `step` inside its own.
        if self._in_step or not args or (guard := self._enter(True)) is None:
            return run(*args, **kwargs)
        has_closure = bool(len(args) > 1 or kwargs) and any(map(callable, (*args[1:], *kwargs.values())))
        guard(Training.part, self._training.before_update, args[0], has_closure)
        phase = self._clock.switch(phases.UPDATE)
        try:
            self._in_step = self._stepped = True
            return run(*args, **kwargs)
        except Exception as error:
            self._note_error("update", error)
            raise
        finally:
            self._clock.switch(phase)
            self._in_step = False
            if self._forward.pending:  # the closure returned without a backward pass
                guard(SkippedSteps.part, self._skipped.check_closure)
            guard(Training.part, self._training.after_update, False)

    def scaler_step(self, run: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """Handles `GradScaler.step`. An update that it skips is a step too, though the optimizer never runs."""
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

    def unscale(self, run: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        if args[0].is_enabled() and (guard := self._enter(True)):
            guard(Training.part, self._tell, "before_rescaling")
            guard(Training.part, self._tell, "on_unscale")
        return run(*args, **kwargs)

    def clip(self, run: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        if not self._forward.in_backward and (guard := self._enter(True)):
            guard(Training.part, self._tell, "before_rescaling")
            guard(Training.part, self._tell, "on_clip", args, kwargs)
        return run(*args, **kwargs)

    def _note_error(self, stage: str, error: Exception) -> None:
        if get_ident() == self._router.thread and not (self._finished or context.is_tracing()):
            context.outside_dynamo(self._guard_unobserved, Crashes.part, self._crashes.note, stage, error)

    def _enter(self, trains: bool) -> Guard | None:
        """The failure boundary to do our work in, or None if this call is not ours to follow."""
        if self._finished:
            return None
        if get_ident() != self._router.thread:
            busy = self._in_step or self._router.inner is not None
            if busy or (self._trained and not trains and self._thread.is_alive()):
                return None
            self._thread = current_thread()
            self._router.thread = self._clock.thread = get_ident()
        self._trained |= trains
        if self._forward.watch.events_left:
            self._forward.watch.stop()
        if context.is_ordinary():
            return self._recorder.guard
        if context.is_capturing():
            reason = "Their kernels run without any Python. Only the steps outside the graph are recorded and checked."
            self._recorder.gap("Steps that are replayed from a CUDA graph", reason)
        return None if context.is_tracing() else self._guard_unobserved

    def _begin(self, guard: Guard, module: nn.Module, args: Args, kwargs: Kwargs) -> Leave | None:
        training = self._training
        forward = self._forward
        if self._in_step and training.is_repeating():
            return None
        if is_loss_module(module):
            self._router.inner = NOBODY
            self._profiling.begin_call(self._is_evaluating)
            return partial(guard, _LOSSES, forward.loss_module, (args, kwargs) if kwargs else args)
        if (layer := self._optimizers.models.locate(module)) is None:
            return None
        self._optimizers.keep_current()
        if forward.pending or training.phase.is_non_finite:
            self._recorder.guard(SkippedSteps.part, self._skipped.check_call, layer)
        training.before_call()
        if (call := forward.begin(layer, module, args, kwargs, training.due, training.kept_bytes())) is None:
            self._profiling.begin_call(self._is_evaluating)
            return None
        if call.callee.count & (call.callee.count - 1) == 0:
            self._look_around(layer.model)
        may_serve_training = call.mode is ModeKeys.TRAIN and (call.with_grad or call.training or not layer.learns)
        self._is_evaluating = not (may_serve_training or (call.with_grad and call.training))
        self._profiling.begin_call(self._is_evaluating)
        if (observer := forward.observer(call)) is None:
            self._router.inner = call.trace or NOBODY
            return partial(guard, _FORWARD, forward.end, call)
        self._recorder.guard("activations", observer.enter, layer, args, kwargs)
        inner_loss = partial(self._guard_unobserved, _LOSSES, forward.loss_module)
        self._router.inner = LayerCalls(self._router, observer, self._recorder.guard, call.trace, inner_loss, layer)
        return partial(self._end_watched, guard, call, observer, args, kwargs)

    def _look_around(self, model: Model) -> None:
        """Notes for the profiler where the model is, and whether other ranks train with it."""
        self._has_peers = self._recorder.options.profile and context.rank_and_size()[1] > 1
        for parameter in model.parameters[:1]:
            self._profiling.note_weight(parameter.tensor)

    def _end_watched(
        self, guard: Guard, call: Call, seen: Activations, args: Args, kwargs: Kwargs, module: nn.Module, output: Any
    ) -> None:
        guard("activations", seen.leave, call.layer, output)
        guard("activations", self._complete, call, seen, module, args, kwargs)
        guard(_FORWARD, self._forward.end, call, module, output)

    def _complete(self, call: Call, seen: Activations, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        """Gets the activations that a watched call did not show, or says why they are absent."""
        inner = call.layer.module()
        if seen.readings is None or inner is None or not (call.callee.compiled or seen.saw_no_layer_of(inner)):
            return
        what = f"Activations inside {call.layer.stem}"
        if isinstance(inner, torch.jit.ScriptModule) or isinstance(module, nn.DataParallel):
            self._recorder.gap(what, "Its layers run in TorchScript or on DataParallel's copies, out of our sight.")
        elif not self._recorder.options.replay_activations:
            reason = (
                "Watching compiled layers would change their graph. replay_activations gets them by running the model "
                "again, which repeats its side effects."
            )
            self._recorder.gap(what, reason if private.has_compiled() else "It calls none of its layers as modules.")
        else:
            layers = LayerCalls(self._router, seen.for_replay(), self._recorder.guard, None, None, None)
            try:
                with (
                    replaying(inner, call.state, args, kwargs) as (args, kwargs),
                    torch.no_grad(),
                    self._router.handled_by(layers),
                ):
                    inner(*args, **kwargs)
            except CannotReplay as error:
                self._recorder.gap(what, str(error))

    def _release(self, model: Model) -> None:
        """Lets go of the weights and activations of a model that is being freed."""
        if not (self._finished or context.is_tracing()):
            self._guard_unobserved(FreshModels.part, self._fresh.note_weights, model)
        self._backup.keep_gradients(model)
        for call in (*self._training.calls(), *self._training.boundaries.earlier_calls):
            if call.layer.model is model:
                call.drop_graph()

    def _under_way(self) -> ModeKeys | None:
        """The mode of a step that has had its forward pass, and is not counted yet."""
        pending = self._forward.pending
        if pending and not (pending[-1].with_grad and pending[-1].training):
            return None if self._training.phase.backwards else ModeKeys.EVAL
        return ModeKeys.TRAIN if pending or self._training.phase.backwards else None

    def _finish(self) -> None:
        self._forward.watch.stop()
        self._finished = True
        self._guard_unobserved(SkippedSteps.part, self._skipped.finish)
        self._guard_unobserved(Training.part, self._training.finish)
        for call in self._training.calls():
            call.release()
        self._optimizers.models.close()
