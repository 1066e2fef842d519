"""Looks at backward passes for what statistics cannot show, and notes it in the trial for rules to judge."""

from __future__ import annotations

import numpy as np

from tensortap.core.kinds import Kind
from tensortap.injector.host.arrays import Array, widened
from tensortap.injector.host.passes import ROWS
from tensortap.injector.host.reports import ACTIVATIONS, Arrival
from tensortap.injector.recording.recorder import Recorder

#: How far from 1 the sum of a softmax may be. That of bfloat16 is the furthest.
_ROUNDING = 0.02
_MOST_SHORT_BATCHES = 128


class Probes:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._usual_rows, self._short_batches = 0.0, 0

    def look(self, arrival: Arrival, step: int, is_first: bool) -> None:
        if is_first:
            _check_loss_inputs(self._recorder, arrival, step)
        # The short batch that ends an epoch gives a noisy loss, which is no spike.
        if self._short_batches < _MOST_SHORT_BATCHES and (rows := arrival.number(ROWS)):
            self._usual_rows = max(self._usual_rows, rows)
            if rows < self._usual_rows / 2:
                facts = {"rows": int(rows), "layer": "", "last": self._short_batches + 1 == _MOST_SHORT_BATCHES}
                self._short_batches += self._recorder.note("unusual_step", str(step), step=step, **facts)


def _check_loss_inputs(recorder: Recorder, arrival: Arrival, step: int) -> None:
    activations = arrival.part(ACTIVATIONS)
    predictions = [port for port in activations if port.slot.info.kind is Kind.PREDICTION]
    if predictions:
        recorder.note("probes", "loss functions", events=["loss_input"])
    outputs = [port for port in activations if port.slot.info.kind is Kind.MODEL_OUTPUT]
    model = outputs[-1].layer.stem if outputs else ""
    for port in (port for port in predictions if port.expects):
        prediction = activations[port]
        sigmoids = (array for other, array in activations.items() if other.slot.info.layer_type == "Sigmoid")
        if _is_softmax(widened(prediction)):
            given = "softmax"
        elif any(np.array_equal(array, prediction) for array in sigmoids):
            given = "sigmoid"
        else:
            continue
        loss = "binary cross entropy" if "binary" in port.slot.info.layer_type.lower() else "cross entropy"
        facts = {"loss": loss, "expects": port.expects, "given": given, "shape": prediction.shape}
        recorder.note("loss_input", f"{model} {loss} {given}", step=step, model=model, **facts)


def _is_softmax(array: Array) -> bool:
    """The classes are along the last axis, or along the second."""
    if array.ndim < 2 or not array.size or not array.min() >= 0:
        return False
    return any(array.shape[axis] > 1 and np.allclose(array.sum(axis), 1, 0, _ROUNDING) for axis in (-1, 1))
