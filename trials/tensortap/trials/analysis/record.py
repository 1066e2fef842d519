"""What the built-in rules read of a trial: each statistic once, thinned, and only up to the first NaN."""

from __future__ import annotations

import math
import re
import weakref
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np

from tensortap.core.errors import TensortapError
from tensortap.core.format.events.base import AnyEvent, Event, OptimizerEvent, ProbesEvent
from tensortap.core.format.events.data import InputSketchEvent, LabelSketchEvent, SketchEvent, TargetSketchEvent
from tensortap.core.format.events.incidents import SPIKE
from tensortap.core.kinds import ACTIVATIONS, PARAMETERS, Kind, TensorInfo
from tensortap.trials.analysis.loss_curve import Curve
from tensortap.trials.analysis.sampled import SampledTensors
from tensortap.trials.analysis.samples import Samples
from tensortap.trials.analysis.stored import event_count, events_of, is_named_like_a_matrix, training_mode
from tensortap.trials.reader.incident import Incident
from tensortap.trials.reader.trial import TrialReader

NORMALISATION = re.compile("norm", re.IGNORECASE)
Sketch = TypeVar("Sketch", bound=SketchEvent)
#: This many optimizers in a row for the same parameters are a habit of the loop, and no phases of training.
_RECREATED = 4
_records: weakref.WeakKeyDictionary[TrialReader, tuple[object, Record]] = weakref.WeakKeyDictionary()


class CannotRun(TensortapError):
    """Raised by a rule that lacks its data. The message says what is missing and how to get it."""


def record_of(trial: TrialReader) -> Record:
    """The record that all rules share for as long as the trial has nothing new."""
    stamp = trial.attempt, trial.status, trial.step_count(), event_count(trial)
    if trial not in _records or _records[trial][0] != stamp:
        _records[trial] = stamp, Record(weakref.proxy(trial))
    return _records[trial][1]


class Record:
    """The statistics, loss curves and events of a trial's training steps, each read once.

    Attributes:
        stop: The step after the last one that counts. Steps after a NaN show only its effects.
    """

    def __init__(self, trial: TrialReader) -> None:
        self.trial = trial
        self.is_live = trial.status == "running"
        self.incident = trial.incident()
        self.mode = training_mode(trial)
        self.stop = self.incident.step + 1 if self.incident else trial.step_count(self.mode)
        self.tensors = sorted((trial.tensor(name).info for name in trial.tensor_names()), key=lambda info: info.order)
        self._samples: dict[tuple[str, str, str | None], Samples] = {}
        self.sampled = SampledTensors(trial, self.mode, self.stop)
        self._events: dict[type[Event], list[Any]] = {}

    @cached_property
    def is_pytorch(self) -> bool:
        """Whether a fix may name PyTorch's functions."""
        return {"keras", "torch"}.intersection(self.trial.metadata.get("versions", ())) == {"torch"}

    def of_kind(self, *kinds: Kind) -> list[TensorInfo]:
        return [info for info in self.tensors if info.kind in kinds]

    def require(self, what: str, names: Sequence[str], statistic: str = "l2") -> None:
        if not self.stop:
            raise CannotRun("The trial has no training step.")
        if not any(len(self.samples(name, statistic)) for name in names):
            raise CannotRun(f"The trial has no {what} of training steps. {self.why_missing}")

    @property
    def why_missing(self) -> str:
        """Why a statistic that the health record usually has is not there."""
        if not self.all_events(ProbesEvent):
            if self.trial.metadata.get("options", {}).get("health_record") is False:
                return "Set health_record to true in the config."
            return "An explicit hook saves only its collections. Add them there, or run the script with no hook."
        if not self.optimizers:
            return "No optimizer made an update, so there was none to measure."
        return "The model has no such tensors, or they could not be seen, as inside compiled code."

    def probes_for(self, kind: type[Event]) -> bool:
        """Whether the adapter checks the training loop for this kind of event."""
        return any(kind.type in probes.events for probes in self.all_events(ProbesEvent))

    def all_events(self, kind: type[AnyEvent]) -> list[AnyEvent]:
        """The events of every worker and step, parsed once."""
        if kind not in self._events:
            self._events[kind] = events_of(self.trial, kind)
        return self._events[kind]

    def events(self, kind: type[AnyEvent]) -> list[AnyEvent]:
        """The events up to the first NaN, of the first worker that has any. Raises if none could have been seen."""
        events = self.all_events(kind)
        if not events and not self.probes_for(kind):
            raise CannotRun("It needs checks inside the training loop, which this trial's framework or hook lacks.")
        stop = self.stop if self.incident else math.inf
        return [event for event in events if event.worker == events[0].worker and (event.step or 0) < stop]

    def sketches(self, kind: type[Sketch]) -> list[Sketch]:
        """The latest sketches of this kind. Raises if the batches, or the labels that it needs, were not seen."""
        if not self.events(InputSketchEvent):
            raise CannotRun("No batch has been measured: no model was called with tensors, or the run was cut short.")
        if kind in (TargetSketchEvent, LabelSketchEvent) and not self.events(TargetSketchEvent):
            raise CannotRun("No labels were seen. They are taken from what a loss function is given.")
        return self.latest_sketches(kind)

    def latest_sketches(self, kind: type[Sketch]) -> list[Sketch]:
        """The same, and empty if there are none."""
        events = self.events(kind) if self.probes_for(kind) else []
        until = max((event.until for event in events), default=0)
        return [event for event in events if event.until == until]

    def sketch(self, kind: type[Sketch], model: str = "") -> Sketch | None:
        """The first of those, of one model or of any."""
        return next((event for event in self.latest_sketches(kind) if model in ("", event.model)), None)

    @cached_property
    def spikes(self) -> list[Incident]:
        return [one for one in self.trial.incidents() if one.kind == SPIKE and one.step < self.stop]

    @cached_property
    def optimizers(self) -> list[OptimizerEvent]:
        return self.all_events(OptimizerEvent)

    @cached_property
    def recreated_optimizers(self) -> list[list[OptimizerEvent]]:
        """Each series of optimizers of one kind that were made for the same parameters."""
        series: dict[tuple[str, ...], list[OptimizerEvent]] = {}
        for event in self.optimizers:
            series.setdefault((event.worker, event.kind, *event.parameters), []).append(event)
        return [events for events in series.values() if len(events) >= _RECREATED and events[0].parameters]

    def samples(self, name: str, statistic: str, worker: str | None = None) -> Samples:
        """The finite values. Empty if the statistic was not recorded."""
        key = name, statistic, worker
        if key not in self._samples:
            found = self.sampled.samples(name, statistic, worker)
            self._samples[key] = found.where(np.isfinite(found.values))
        return self._samples[key]

    def rms(self, name: str) -> Samples:
        counts = self.samples(name, "count")
        if not len(counts):  # smdebug saved statistics without the shape
            spread = self.samples(name, "std")
            return Samples(
                spread.steps, np.hypot(spread.values, list(map(self.samples(name, "mean").at, spread.steps)))
            )
        return self.samples(name, "l2").divided_by(Samples(counts.steps, np.sqrt(counts.values)))

    def scalars(self, name: str, worker: str | None = None) -> Samples:
        """Every step of a loss or a learning rate."""
        tensor = self.trial.tensor(name)
        statistic = "value" if tensor.is_scalar and tensor.has_values else "mean"
        if statistic == "mean" and not tensor.has_statistic(statistic):
            return Samples()
        return Samples(*tensor.series(statistic, self.mode, worker)).between(0, self.stop)

    def shape(self, name: str) -> tuple[int, ...]:
        return self.sampled.shape(name) or ()

    def is_matrix(self, info: TensorInfo) -> bool:
        shape = self.sampled.shape(info.name)
        return is_named_like_a_matrix(info) if shape is None else len(shape) > 1

    @cached_property
    def gradients(self) -> dict[str, TensorInfo]:
        """The gradients, by the name of their parameter."""
        return {info.parameter: info for info in self.of_kind(Kind.GRADIENT)}

    @cached_property
    def matrices(self) -> list[TensorInfo]:
        """The weights that connect units, as opposed to biases and scales, or else their gradients."""
        weights = {info.name: info for info in self.of_kind(*PARAMETERS)}
        everything = sorted({**self.gradients, **weights}.values(), key=lambda info: info.order)
        return [i for i in everything if self.is_matrix(i) and not NORMALISATION.search(i.layer_type)]

    @cached_property
    def trained_matrices(self) -> list[TensorInfo]:
        return [info for info in self.matrices if not self.gradients or (info.parameter or info.name) in self.gradients]

    @cached_property
    def matrix_gradients(self) -> dict[str, list[TensorInfo]]:
        """The gradients of the weight matrices of each model, from the first layer to the last."""
        by_model: dict[str, list[TensorInfo]] = {}
        for info in self.trained_matrices if self.gradients else ():
            by_model.setdefault(info.model, []).append(self.gradients[info.parameter or info.name])
        return by_model

    @cached_property
    def weighted_layers(self) -> set[tuple[str, str]]:
        known = re.compile("Linear|Conv|Dense|RNN|LSTM|GRU")
        by_type = [info for info in self.of_kind(*ACTIVATIONS) if info.layer and known.match(info.layer_type)]
        return {(info.model, info.layer) for info in (*self.matrices, *by_type)}

    def has_weights(self, info: TensorInfo) -> bool:
        return (info.model, info.layer) in self.weighted_layers

    def optimizer_at(self, step: int, name: str = "") -> OptimizerEvent:
        """The optimizer in use at that step. Its members are empty if none was seen."""
        events = [event for event in self.optimizers if event.step <= step and name in ("", event.name)]
        return max(events, key=lambda event: event.step, default=OptimizerEvent(step=-1))

    def learning_rate(self, curve: Curve) -> Samples:
        """The largest learning rate among the parameter groups."""
        infos = self.of_kind(Kind.LEARNING_RATE)
        infos = [info for info in infos if info.optimizer == curve.info.optimizer] or ([] if curve.contested else infos)
        rates = [self.scalars(info.name).between(curve.first_step, curve.stop) for info in infos]
        steps = max((rate.steps for rate in rates), key=len, default=np.empty(0, np.int64))
        fastest = np.zeros(len(steps))
        for rate in filter(len, rates):
            fastest = np.maximum(fastest, np.interp(steps, rate.steps, rate.values, left=0, right=0))
        return Samples(steps, fastest)

    @cached_property
    def curves(self) -> list[Curve]:
        """A curve for each loss that was trained on and each phase. A new optimizer begins a phase."""
        losses = self.of_kind(Kind.LOSS)
        series = {info: self.scalars(info.name) for info in [info for info in losses if info.objective] or losses[-1:]}
        series = {info: loss for info, loss in series.items() if len(loss)}
        curves = []
        repeats = {event.step for events in self.recreated_optimizers for event in events[1:]}
        for info, loss in series.items():
            begins = {event.step for event in self.optimizers if event.name == info.optimizer} - repeats
            for start, stop in pairwise(sorted({0, *begins, int(loss.steps[-1]) + 1})):
                phase = loss.between(start, stop)
                if len(phase := phase.where(np.isfinite(phase.values))):
                    rivals = [other.between(start, stop) for other in series.values() if other is not loss]
                    curves.append(self._curve(info, phase, stop, any(len(r) > len(phase) // 20 for r in rivals)))
        return sorted(curves, key=lambda curve: curve.first_step)

    def require_curves(self) -> list[Curve]:
        if not self.curves:
            raise CannotRun("The trial has no finite loss of a training step.")
        return self.curves

    def curve_at(self, step: int) -> Curve | None:
        return next((curve for curve in reversed(self.curves) if curve.first_step <= step), None)

    def fall_at(self, step: int) -> float:
        """How far the loss fell in the phase of that step. NaN if the run cannot tell whether it should have fallen."""
        curve = self.curve_at(step)
        return curve.fall if curve and curve.length >= 50 and not curve.began_trained else np.nan

    def course_at(self, step: int) -> str:
        """A sentence on how the loss went in that step's phase, with a leading space. It may be empty."""
        curve = self.curve_at(step)
        return f" {curve.course.capitalize()}." if curve and curve.should_fall and curve.length > 1 else ""

    def _curve(self, info: TensorInfo, loss: Samples, stop: int, contested: bool) -> Curve:
        # A phase may begin between two sampled steps, and a short one may have none.
        spreads = {i.name: self.samples(i.name, "std") for i in self.of_kind(Kind.MODEL_OUTPUT)}
        during = {name: found for name, std in spreads.items() if len(found := std.between(loss.steps[0], stop))}
        outputs = list(during or spreads)
        shape = self.shape(outputs[-1]) if outputs else ()
        function = info.layer_type.lower().replace("_", "")
        chance = np.nan
        if re.search("bce|binarycross", function):
            chance = math.log(2)
        elif re.search("crossentropy|nll", function) and len(shape) > 1:
            chance = math.log(max(shape[1 if len(shape) > 3 else -1], 1))
        variance = during[outputs[-1]].values[0] ** 2 if during else np.nan
        earlier = self.scalars(info.name).between(0, loss.steps[0]).values[:3]
        untrained = float(np.median(earlier)) if len(earlier) else np.nan
        non_finite = self.incident is not None and stop >= self.incident.step
        rows = math.prod(shape[:1] if len(shape) != 3 else shape[:2]) if shape else 0
        return Curve(info, loss, stop, contested, non_finite, chance, variance, untrained, rows)
