"""One call of a model by the script, and what is remembered about such calls."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from tensortap.core.modes import ModeKeys
from tensortap.injector.recording.draft import Draft
from tensortap.injector.torch.context import never_compiled
from tensortap.injector.torch.losses import UNNAMED
from tensortap.injector.torch.models import Layer
from tensortap.injector.torch.state import Circumstances, Habits

#: A loss function's stem, its result (see `TorchOps.scalar`), and the type of that.
Term = tuple[str, float | torch.Tensor, torch.dtype]
_MOST_KEPT_GRADIENT_ELEMENTS = 4 << 20


class Callee:
    """A layer that the script calls directly: usually a whole model.

    Attributes:
        called: The module that was last called: the layer's own, or a wrapper.
        fates: What the last call turned out to be part of, by whether gradients were on and the module was training.
        ends: The extremes of what each layer took and gave in the first call. A layer may give -inf by design.
        updated: Whether an update has followed that call.
        has_company: Whether other calls have come between a routine call of it and the backward pass.
        shows_its_layers: Whether watching it gave their activations, the last time that those were due.
        fruitless: For each mode, the calls in a row after which no functional loss was seen.
    """

    def __init__(self, habits: Habits, compiled: bool) -> None:
        self.habits, self.compiled = habits, compiled
        self.fates: dict[tuple[bool, bool], ModeKeys] = {}
        self.ends: list[tuple[tuple[str, bool], tuple[torch.Tensor, torch.Tensor]]] = []
        self.updated = self.has_company = self.shows_its_layers = False
        self.loss_stem = UNNAMED
        self.count = 0
        self.called: weakref.ref[torch.nn.Module] | None = None
        self.fruitless = dict.fromkeys(ModeKeys, 0)


class Call:
    """Whether a call was training or evaluation shows only later, by whether a backward pass goes through it.

    Attributes:
        draft, weights: The activations read during it, and the weights if it looked like evaluation.
        is_routine: Whether it is taken to be training without being followed; see `routine`.
        terms: The losses computed from it.
        labels: What those losses compared it with.
        reached: Whether a backward pass went through it.
        output_gradients: What that pass brought to each output.
    """

    def __init__(self, layer: Layer, callee: Callee, with_grad: bool, training: bool) -> None:
        self.layer, self.callee, self.with_grad, self.training = layer, callee, with_grad, training
        self.args: tuple[Any, ...] = ()
        self.kwargs: dict[str, Any] = {}
        self.circumstances: Circumstances | None = None
        self.draft: Draft | None = None
        self.weights: Draft | None = None
        self.terms: list[Term] = []
        self.labels: list[torch.Tensor] = []
        self.reached = self.is_routine = self.has_half_output = False
        self.output_gradients: dict[int, torch.Tensor] = {}
        self.outputs: list[weakref.ref[torch.Tensor]] = []
        self._graph: list[weakref.ref[_Arrival]] = []

    def follow(self, outputs: list[torch.Tensor], in_backward: Callable[[], bool]) -> None:
        self.reached = not torch.is_grad_enabled()  # under reentrant checkpointing, the graph is built later
        for index, output in enumerate(outputs):
            if (node := output.grad_fn) is not None:
                arrival = _Arrival(self, index, output.output_nr, in_backward)
                node.register_prehook(arrival)
                self.outputs.append(weakref.ref(output))
                self.has_half_output |= output.dtype is torch.float16
                self._graph.append(weakref.ref(arrival))

    def follow_late(self, in_backward: Callable[[], bool]) -> None:
        """For a routine call that turns out not to be. If its output is gone, it is still taken to be training."""
        outputs, self.outputs = [output for kept in self.outputs if (output := kept()) is not None], []
        self.follow(outputs, in_backward)
        self.reached, self.is_routine = not outputs, False

    def may_be_reached(self) -> bool:
        """The autograd graph owns our hooks, so they are gone once it is."""
        return self.reached or any(arrival() is not None for arrival in self._graph)

    @property
    def fate(self) -> ModeKeys | None:
        """What the last call like this one turned out to be part of."""
        return self.callee.fates.get((self.with_grad, self.training))

    def was(self, mode: ModeKeys) -> None:
        self.callee.fates[self.with_grad, self.training] = mode

    def release(self) -> None:
        """A script that keeps its losses also keeps our hooks, and so this object. That must not keep a batch."""
        self.args, self.kwargs, self.labels, self.output_gradients = (), {}, [], {}
        self.draft = self.weights = self.circumstances = None


class _Arrival:
    __slots__ = ("__weakref__", "_call", "_in_backward", "_index", "_slot")

    def __init__(self, call: Call, index: int, slot: int, in_backward: Callable[[], bool]) -> None:
        self._call, self._index, self._slot, self._in_backward = call, index, slot, in_backward

    @never_compiled
    def __call__(self, gradients: tuple[torch.Tensor | None, ...]) -> None:
        if self._in_backward():
            self._call.reached = self._call.layer.learns = True
            gradient = gradients[self._slot]
            if gradient is not None and self._call.circumstances and gradient.numel() <= _MOST_KEPT_GRADIENT_ELEMENTS:
                self._call.output_gradients[self._index] = gradient
