"""Turns forward passes that train nothing, as they arrive, into EVAL and PREDICT steps."""

from __future__ import annotations

import time
from collections.abc import Mapping

from tensortap.core.kinds import Kind, TensorInfo
from tensortap.core.modes import ModeKeys
from tensortap.injector.host.arrays import ArrayOps
from tensortap.injector.host.models import Models
from tensortap.injector.host.passes import LOSS, add_terms
from tensortap.injector.host.reading import Parts, read_activations, read_weights
from tensortap.injector.host.reports import ACTIVATIONS, WEIGHTS, Arrival
from tensortap.injector.recording.draft import Step
from tensortap.injector.recording.recorder import Recorder
from tensortap.injector.recording.selection import Slot


class Inference:
    """A step stays open for the other replicas' shares of the loss, and for the metrics."""

    def __init__(self, recorder: Recorder, models: Models, parts: Parts) -> None:
        self._recorder, self._models, self._parts, self._ops = recorder, models, parts, ArrayOps()
        self._step: Step | None = None
        self._loss = 0.0

    def expect(self, mode: ModeKeys, replica: int) -> set[str]:
        if replica:
            return set()
        self.commit()
        return self._parts.due(self._recorder.due(mode))

    def add(self, mode: ModeKeys, replica: int, arrival: Arrival) -> None:
        if not replica:
            self.commit()
            self._step, self._loss = self._recorder.begin(mode, self._ops), 0.0
        if self._step is None:
            return
        draft = self._step.draft
        add_terms(draft, [arrival])
        if (loss := arrival.number(LOSS)) is not None:
            self._loss += loss
            info = TensorInfo("loss_output_0", Kind.LOSS, layer_type="loss", order=self._models.next_place())
            draft.add_scalar(self._models.slot(info), (self._loss,), "float32")
        if arrival.parts:
            read_activations(draft, arrival.part(ACTIVATIONS))
            read_weights(draft, arrival.part(WEIGHTS))
            draft.seconds += time.perf_counter() - arrival.asked

    def add_scalars(self, scalars: Mapping[Slot, float]) -> None:
        """To the latest step, which they complete."""
        if self._step is not None:
            for slot, value in scalars.items():
                self._step.draft.add_scalar(slot, (value,))
        self.commit()

    def commit(self) -> None:
        step, self._step = self._step, None
        if step is not None:
            self._recorder.commit(step, self._ops)
