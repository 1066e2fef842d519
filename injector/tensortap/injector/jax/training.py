"""Records one attempt's passes as TRAIN steps, and its evaluations as EVAL steps.

JAX returns before the device has finished. So that the script can go on meanwhile, a step's numbers are read a step or
two later, and added to it then. Only a step whose tensors are due is waited for.
"""

from __future__ import annotations

import functools
import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from tensortap.core.format.events.base import OptimizerEvent, ProbesEvent
from tensortap.core.kinds import GRADIENT_NORM
from tensortap.core.modes import ModeKeys
from tensortap.core.sampling import samples_per_doubling
from tensortap.injector.graph.arrays import Array, ArrayOps, at_least_float32, sample, update_fields
from tensortap.injector.graph.boundaries import StepBoundaries
from tensortap.injector.graph.dispatcher import BusyClock
from tensortap.injector.graph.models import Models
from tensortap.injector.graph.reading import DueParts
from tensortap.injector.graph.summaries import Summary
from tensortap.injector.graph.transfers import GRADIENTS, WEIGHTS
from tensortap.injector.jax import arrays, incidents
from tensortap.injector.jax.arrays import Measured
from tensortap.injector.jax.marks import Optimizer
from tensortap.injector.jax.models import TrainedModel
from tensortap.injector.jax.passes import Pass
from tensortap.injector.monitors.base import StepSignals
from tensortap.injector.monitors.builtin import monitors_for
from tensortap.injector.monitors.spikes import Spikes
from tensortap.injector.naming import learning_rate
from tensortap.injector.recording.readings import PendingReadings, Reading, Step
from tensortap.injector.recording.recorder import Recorder
from tensortap.injector.recording.sampler import Sampler

_MOST_WAITING = 2
_SECONDS_AT_CLOSE = 20.0
_MOST_ACCUMULATED = 256
_ACCUMULATED = "The sum of accumulated gradients", "The gradients are those of a step's first pass."
_IN_A_SCAN = "Tensors of the steps inside jax.lax.scan", "They are read at the first step of the next call instead."


class Training:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.models: list[TrainedModel] = []
        self._catalogue = Models(recorder)
        self._ops = ArrayOps()
        self._parts = DueParts(recorder.selection)
        self._boundaries = StepBoundaries(recorder, self._ops)
        self._monitors = monitors_for(recorder, self._ops, Spikes(recorder))
        self._clock = BusyClock()
        recorder.budget_by(self._clock)
        #: A replay costs as much as a step, so it has a thinner automatic schedule.
        self._replays = Sampler(recorder.options.overhead_budget, self._clock)
        #: What is on its way from the device, each with what reads it.
        self._waiting: deque[tuple[Measured, Callable[[], None]]] = deque()
        self._is_evaluating = self._has_timed_out = False
        #: The collections that fell due inside a scan, where no tensor can be read.
        self._owed = 0
        self._listed: deque[int] = deque(maxlen=64)
        self._latest: dict[TrainedModel, Pass] = {}
        #: The first pass of each model's latest step that has been read, with the losses of all its passes.
        self._read_last: dict[TrainedModel, tuple[Pass, list[float]]] = {}
        recorder.note(ProbesEvent(events=[]), "jax")  # every step is watched, though no probe of the loop runs
        recorder.gap("Activations", "JAX's compiled steps do not return them.")

    def add_model(self, seen: Pass) -> TrainedModel:
        model = TrainedModel(self._catalogue, seen, self.models)
        self.models.append(model)
        self._catalogue.note_counts({parameter for one in self.models for parameter in one.parameters})
        return model

    def begin(self, model: TrainedModel, seen: Pass) -> None:
        """Counts a pass and reads the tensors that are due, before the step can overwrite them."""
        self._clock()
        if self._is_evaluating or any(one.steps > 1 for one in self._latest.values()):
            self._is_evaluating = False
            self.settle()
        latest = self._latest.get(model)
        self._latest[model] = seen
        if latest and not seen.updates and latest.earlier < _MOST_ACCUMULATED and seen.is_repeat:
            seen.record = latest.record
            seen.earlier = latest.earlier + 1
            self.recorder.gap(*_ACCUMULATED)
            return
        current = self._boundaries.enter(model.optimizer, 0)
        seen.record = step = current.step
        step.readings.due |= self._owed
        step.sampled = step.sampled or bool(self._owed & self.recorder.selection.automatic)
        self._owed = 0
        squared_norm = None
        if self._parts.due(step.readings.due) & {WEIGHTS, GRADIENTS}:
            squared_norm = self.recorder.guard("weights and gradients", self._read_tensors, model, seen, step.readings)
        is_known = squared_norm is not None and current.squared_norm is not None
        current.squared_norm = (current.squared_norm or 0.0) + (squared_norm or 0.0) if is_known else None

    def end(self, model: TrainedModel, seen: Pass) -> None:
        """Takes a pass that has been dispatched and measured."""
        self._has_timed_out = False
        self._boundaries.leave(1)
        read = self._read_scan if seen.steps > 1 else self._read_numbers
        self._wait_for(seen.measured, functools.partial(read, model, seen))

    def evaluate(self, model: TrainedModel, measured: Measured, rows: int) -> None:
        self._boundaries.commit()
        if not self._is_evaluating:
            self._is_evaluating = True
            self.settle()
            self._add_last_losses()
        step = self.recorder.begin(ModeKeys.EVAL, self._ops)
        step.batch_size = rows
        self._wait_for(measured, functools.partial(self._read_evaluation, model, step, measured))

    def settle(self) -> None:
        while self._waiting:
            self._waiting.popleft()[1]()

    def finish(self, is_closing: bool) -> None:
        """Writes all that is pending. The run may be ending because its device hangs."""
        self._boundaries.commit()
        deadline = time.monotonic() + (0.0 if self._has_timed_out else _SECONDS_AT_CLOSE)
        while self._waiting and time.monotonic() < deadline:
            if self._waiting[0][0].is_ready():
                self._waiting.popleft()[1]()
            else:
                time.sleep(0.002)
        self._has_timed_out = bool(self._waiting)
        self._add_last_losses()
        if is_closing and self._waiting:
            self._waiting.clear()
            self.recorder.gap("The losses of the last steps", "The device had not finished them.", lost=True)
        elif is_closing:
            self.recorder.guard("weights and gradients", self._read_last_step)

    def _wait_for(self, measured: Measured, read: Callable[[], None]) -> None:
        self._waiting.append((measured, read))
        while self._waiting and (len(self._waiting) > _MOST_WAITING or self._waiting[0][0].is_ready()):
            self._waiting.popleft()[1]()

    def _read_evaluation(self, model: TrainedModel, step: Step, measured: Measured) -> None:
        if (loss := measured.loss) is not None:
            step.readings.add_scalar(model.loss, (loss,), "float32")
        self.recorder.commit(step, self._ops)

    def _read_tensors(self, model: TrainedModel, seen: Pass, readings: PendingReadings) -> float | None:
        """Returns the squared norm of the gradients, if they were read and are those of the whole step."""
        parts = self._parts.due(readings.due)
        jax.block_until_ready([seen.weights, seen.gradients])  # this wait is no cost of the sample
        gradients = self._gradients(seen, readings.due) if GRADIENTS in parts else ()
        began = time.perf_counter()
        gradients = arrays.on_host(gradients, GRADIENTS in self._parts.summarizable)
        weights = arrays.on_host(seen.weights if WEIGHTS in parts else (), WEIGHTS in self._parts.summarizable)
        for parameter, weight in zip(model.parameters, weights, strict=False):
            readings.add(parameter.weight, weight)
        for parameter, gradient in zip(model.parameters, gradients, strict=False):
            readings.add(parameter.gradient, gradient)
        if self.recorder.selection.form(-1).update:
            pushes = map(sample, gradients) if gradients else itertools.repeat(None)
            seen.samples = [(sample(weight), push) for weight, push in zip(weights, pushes, strict=False)]
        is_whole = bool(gradients) and not (seen.traced and seen.traced.is_partial)
        squared_norm = sum(map(_squared_norm, gradients)) if is_whole else None
        readings.seconds += time.perf_counter() - began
        if seen.steps > 1:
            self._add_first_update(model, seen, readings, bool(gradients))
        return squared_norm

    def _add_first_update(self, model: TrainedModel, seen: Pass, readings: PendingReadings, may_replay: bool) -> None:
        """A scan returns the weights of its last step, so the update of its first comes from a replay."""
        assert seen.traced is not None
        replay = seen.traced.first_update
        if replay.obstacle:
            self.recorder.gap("Updates", replay.obstacle)
        elif seen.samples and may_replay:
            self._add_update(model, seen, Measured({}, replay(seen.inputs)).samples, readings)
        seen.samples = ()

    def _gradients(self, seen: Pass, due: int) -> Sequence[Any]:
        """Those that the script was given, or else those of a replay, which also gives the loss."""
        traced = seen.traced
        if seen.gradients or traced is None:
            return seen.gradients
        if not seen.can_replay:
            if traced.replay.obstacle:
                self.recorder.gap("Gradients", traced.replay.obstacle)
            return ()
        if traced.is_partial:
            self.recorder.gap(*_ACCUMULATED)
        if not traced.gradients:
            self.recorder.gap("Gradients", "The step takes several, of parts of the batch, and combines them itself.")
        self._replays.per_doubling = samples_per_doubling(traced.replay.seconds)
        is_requested = GRADIENTS in self._parts.due(due & ~self.recorder.selection.automatic)
        covered = range(max(0, seen.step - seen.steps + 1), seen.step + 1)
        if not (is_requested or any(map(self._replays.would_pick, covered))):
            return ()
        began = time.perf_counter()
        loss, *gradients = traced.replay(seen.inputs)
        loss.block_until_ready()
        seconds = time.perf_counter() - began
        self.recorder.overhead.reading += seconds
        if seen.step:  # the first one includes compiling
            self._replays.charge(seen.step, seconds)
        if traced.returned_loss is None:
            seen.numbers.setdefault("loss", loss)
        return gradients

    def _read_last_step(self) -> None:
        """Adds the last step to the automatic schedule, which cannot know it in advance, if its arrays were kept."""
        last = self.recorder.steps_begun(ModeKeys.TRAIN) - 1
        for model, seen in self._latest.items():
            readings = self.recorder.new_readings(self.recorder.passed_over(last), self._ops)
            if seen.step == last and readings.due and not seen.is_spent:
                seen.inputs = {}
                squared_norm = self._read_tensors(model, seen, readings)
                if squared_norm is not None and len(self.models) == 1:
                    readings.add_scalar(self._catalogue.slot(GRADIENT_NORM), (math.sqrt(squared_norm),))
                if seen.updates:
                    self._add_update(model, seen, seen.measured.samples, readings)
                self._add_to_step(seen.record, readings)
        self._latest.clear()

    def _read_numbers(self, model: TrainedModel, seen: Pass) -> None:
        """Adds a pass's loss to its step. The update of a pass that makes none itself shows at the next one."""
        samples = seen.measured.samples
        model.note_samples(samples)
        before, losses = self._read_last.get(model, (None, []))
        if not seen.earlier:
            if before is not None and not before.updates:
                self._add_losses(model, before, losses)
                self._add_result(model, before, samples, seen.optimizer, None)
            losses = []
            self._read_last[model] = seen, losses
        if seen.loss is not None:
            losses.append(seen.loss)
        if seen.updates:
            self._add_losses(model, seen, losses)
            self._add_result(model, seen, samples, seen.optimizer, seen.measured.number("rate"))
        is_finite = math.isfinite(seen.loss or 0.0) and seen.has_finite_weights and seen.measured.has_finite_gradients
        signals = StepSignals(seen.step, seen.loss, is_finite, seen.rows, series=model.name)
        last_step = None if before is None else before.step
        self._monitors.on_step(signals, functools.partial(incidents.snapshot, model, seen, last_step))
        if seen is not self._latest.get(model):
            seen.let_go()

    def _read_scan(self, model: TrainedModel, first: Pass) -> None:
        """Counts the later steps of a call that made several. Only their losses are known, and they share its time."""
        self._read_numbers(model, first)
        ends_finite = first.measured.has_finite_weights
        seconds = (time.time() - first.began) / first.steps
        for row, loss in enumerate(first.each_loss()[1:], 1):
            current = self._boundaries.enter(model.optimizer, 0)
            current.step.time = first.began + (row + 1) * seconds
            current.squared_norm = None
            current.losses[model.loss] = loss
            if self._parts.due(current.step.readings.due) & {WEIGHTS, GRADIENTS}:
                self._owed |= current.step.readings.due
                self.recorder.gap(*_IN_A_SCAN)
            self._boundaries.commit()
            is_finite = math.isfinite(loss) and (ends_finite or row + 1 < first.steps)
            signals = StepSignals(current.step.number, loss, is_finite, series=model.name)
            self._monitors.on_step(signals, functools.partial(incidents.snapshot_in_scan, model, first, row, loss))

    def _add_to_step(self, step: Step, readings: PendingReadings) -> None:
        """A step that was committed with no reading is listed in the trial only now."""
        if self._boundaries.open is not None and self._boundaries.open.step is step:
            step.absorb(readings)
        elif step.readings.by_target or step.number in self._listed:
            self.recorder.amend(step.number, readings, self._ops)
        elif readings.by_target:
            self._listed.append(step.number)
            self.recorder.commit(Step(step.mode, step.number, step.global_number, readings), self._ops)

    def _add_last_losses(self) -> None:
        for model, (seen, losses) in self._read_last.items():
            self._add_losses(model, seen, losses)

    def _add_losses(self, model: TrainedModel, seen: Pass, losses: list[float]) -> None:
        if losses:
            readings = self.recorder.new_readings(seen.record.readings.due, self._ops)
            readings.add_scalar(model.loss, (sum(losses) / len(losses),), "float32")
            self._add_to_step(seen.record, readings)
            losses.clear()

    def _add_result(
        self, model: TrainedModel, seen: Pass, samples: Array, optimizer: Optimizer | None, rate: float | None
    ) -> None:
        readings = self.recorder.new_readings(seen.record.readings.due, self._ops)
        if rate is None and optimizer is not None and np.ndim(optimizer.rate) == 0 and _is_number(optimizer.rate):
            rate = float(optimizer.rate)
        name = model.optimizer.name
        if rate is not None:
            readings.add_scalar(self._catalogue.slot(learning_rate(name)), (rate,))
        self._add_update(model, seen, samples, readings)
        self._add_to_step(seen.record, readings)
        if not model.is_described:
            model.is_described = True
            event = OptimizerEvent(
                step=seen.step,
                name=name,
                kind=optimizer.kind if optimizer else "",
                groups=[{} if rate is None else {"lr": rate}],
                parameters=[parameter.name for parameter in model.parameters],
            )
            self.recorder.note(event, name)

    def _add_update(self, model: TrainedModel, seen: Pass, samples: Array, readings: PendingReadings) -> None:
        """`samples` are of the weights after the update."""
        if not seen.samples:
            return
        for parameter, dtype, (old, push), new in zip(
            model.parameters, model.dtypes, seen.samples, model.split(samples), strict=True
        ):
            if (form := readings.form(parameter.weight)) and form.update:
                reading = Reading(dtype, parameter.shape, update_fields(old, new, push))
                readings.put(parameter.weight, ("update",), reading)


def _is_number(rate: Any) -> bool:
    return hasattr(rate, "__float__") and not arrays.any_deleted([rate])


def _squared_norm(gradient: Any) -> float:
    if isinstance(gradient, Summary):
        return gradient.fields(["moments"])[3]
    flat = at_least_float32(gradient).reshape(-1)
    return float(np.einsum("i,i->", flat, flat, dtype=np.float64))
