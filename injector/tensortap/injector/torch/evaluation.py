"""Groups the calls that turned out to be evaluation into EVAL steps."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from tensortap.core.modes import ModeKeys
from tensortap.injector.recording.draft import Draft, Step
from tensortap.injector.recording.recorder import Recorder
from tensortap.injector.torch.calls import Call
from tensortap.injector.torch.losses import LossNames
from tensortap.injector.torch.models import Layer
from tensortap.injector.torch.ops import TorchOps


def add_terms(draft: Draft, terms: Iterable[tuple[str, torch.Tensor]], names: LossNames, ops: TorchOps) -> None:
    """A loss function that was called several times gives the mean."""
    by_stem: dict[str, list[torch.Tensor]] = {}
    for stem, value in terms:
        by_stem.setdefault(stem, []).append(value)
    for stem, values in by_stem.items():
        if (slot := names.slot(stem)).collections & draft.due:
            ops.add_scalar(draft, slot, values[0] if len(values) == 1 else sum(values[1:], values[0]) / len(values))


class Evaluation:
    """An EVAL step is one round of calls in which no layer is called twice: one batch, or one generated token."""

    def __init__(self, recorder: Recorder, ops: TorchOps, names: LossNames) -> None:
        self._recorder, self._ops, self._names = recorder, ops, names
        self._step: Step | None = None
        self._layers: set[Layer] = set()
        self._terms: list[tuple[str, torch.Tensor]] = []

    def due(self, layer: Layer) -> int:
        """What is due at the step that a call of this layer would be part of."""
        if layer in self._layers:
            self.finish()
        return self._recorder.due(ModeKeys.EVAL) if self._step is None else self._step.draft.due

    def add(self, call: Call) -> None:
        if call.layer in self._layers:
            self.finish()
        self._step = self._step or self._recorder.begin(ModeKeys.EVAL, self._ops)
        self._layers.add(call.layer)
        self._terms += call.terms
        for draft in filter(None, (call.draft, call.weights)):
            self._step.absorb(draft)
        call.was(ModeKeys.EVAL)
        call.release()

    def finish(self) -> None:
        if (step := self._step) is not None:
            terms, self._step, self._layers, self._terms = self._terms, None, set(), []
            add_terms(step.draft, terms, self._names, self._ops)
            self._recorder.commit(step, self._ops)
