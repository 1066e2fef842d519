"""Where NaN and infinity enter and leave each layer during a replay."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from tensortap.injector.torch.calls import Callee
from tensortap.injector.torch.finite import Flaw, flaws_of
from tensortap.injector.torch.graph import leaves_of, nodes_of
from tensortap.injector.torch.models import Layer
from tensortap.injector.torch.plain import ORDINARY
from tensortap.injector.torch.trees import tensors_in


def flaws_unless_mask(tensors: Iterable[torch.Tensor]) -> Flaw:
    """A constant whose only flaw is -inf is a mask."""
    flaws = Flaw.NONE
    for tensor in tensors:
        found = flaws_of([tensor])
        flaws |= Flaw.NONE if found == Flaw.MINUS_INF and not tensor.requires_grad else found
    return flaws


def usual_flaws(callee: Callee) -> dict[tuple[str, bool], Flaw]:
    """What each layer took and gave in a model's first call. There is nothing to go by if that is the call at fault."""
    flaws: dict[tuple[str, bool], Flaw] = {}
    for port, ends in callee.ends if callee.updated else ():
        flaws[port] = flaws.get(port, Flaw.NONE) | flaws_of(ends)
    return flaws


def _peak(tensors: Iterable[torch.Tensor]) -> float:
    dense = [t.detach() for t in tensors if type(t) in ORDINARY and t.layout is torch.strided and not t.is_nested]
    sizes = [
        t.abs().float().nan_to_num(0.0, 0.0, 0.0).max().item() for t in dense if t.is_floating_point() and t.numel()
    ]
    return max(sizes, default=math.nan)


@dataclass
class Visit:
    """One call of a layer. The autograd nodes that it made have sequence numbers from `first_node` up to `end_node`."""

    layer: Layer
    parent: Visit | None
    given: Flaw
    input_peak: float
    first_node: int
    end_node: int = 0
    returned: Flaw = Flaw.NONE
    dtype: str = ""


@dataclass
class Origin:
    layer: Layer
    is_argument: bool = False
    facts: dict[str, Any] = field(default_factory=dict)


class Trace:
    def __init__(self) -> None:
        self._open: Visit | None = None
        self._events: list[tuple[Visit, bool]] = []
        self._in_backward: Origin | None = None

    def enter(self, layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = tensors_in((args, kwargs))
        self._open = Visit(layer, self._open, flaws_unless_mask(given), _peak(given), _next_node())
        self._events.append((self._open, False))

    def leave(self, layer: Layer, output: Any) -> None:
        if (visit := self._open) is not None:
            returned = tensors_in(output)
            visit.returned, visit.end_node = flaws_unless_mask(returned), _next_node()
            visit.dtype = "".join(str(tensor.dtype).removeprefix("torch.") for tensor in returned[:1])
            self._events.append((visit, True))
            self._open = visit.parent

    def first_in_forward(self, usual: Mapping[tuple[str, bool], Flaw]) -> Origin | None:
        """`usual` has the flaws of each layer's inputs and outputs on a healthy step, which are there by design."""
        if not self._events:
            return None
        outermost, suspect = self._events[0][0], None
        for visit, left in self._events[1:]:
            flaws = visit.returned if left else visit.given
            flaws &= ~usual.get((visit.layer.path, left), Flaw.NONE)
            if suspect is not None:
                if left and visit.given and not visit.returned and suspect[2] == Flaw.MINUS_INF:
                    suspect = None  # a softmax, say, has made it finite again
            elif flaws:
                suspect = visit, left, flaws
                if flaws != Flaw.MINUS_INF:
                    break
        if suspect is None:
            return None
        visit, left, flaws = suspect
        owner = visit if left or visit.parent is None else visit.parent
        facts = {
            "value": "NaN" if flaws & Flaw.NAN else "inf" if flaws & Flaw.PLUS_INF else "-inf",
            "input_peak": owner.input_peak,
            "dtype": visit.dtype,
            "before": "" if left else visit.layer.stem,
        }
        # A flawed argument is to blame unless the layer at fault was itself given clean inputs.
        return Origin(owner.layer, bool(outermost.given and owner.given), facts)

    def first_in_backward(self) -> Origin | None:
        return self._in_backward

    def run_backward(self, outputs: list[torch.Tensor], gradients: Mapping[int, torch.Tensor]) -> None:
        """From the gradients that the real pass brought or, if those were not kept, from some of the usual size."""
        used = {n: output for n, output in enumerate(outputs) if output.grad_fn and (n in gradients or not gradients)}
        if not used or flaws_of(gradients.values()):
            return
        nodes = {node: None for output in used.values() for node in nodes_of(output)}
        seeds = [gradients[n] if n in gradients else _made_up_gradient(output) for n, output in used.items()]
        leaves = list({id(leaf): leaf for output in used.values() for leaf in leaves_of(output)}.values())
        hooks = [
            node.register_hook(partial(self._passed, node.name(), node._sequence_nr()))
            for node in nodes
            if not hasattr(node, "variable")
        ]
        try:
            torch.autograd.grad(list(used.values()), leaves, seeds, allow_unused=True)
        finally:
            for hook in hooks:
                hook.remove()

    def _passed(self, name: str, number: int, produced: tuple[Any, ...], received: tuple[Any, ...]) -> None:
        if self._in_backward is None and (flaws := flaws_of(produced)):
            visits = [visit for visit, left in self._events if left and visit.first_node <= number < visit.end_node]
            visit = visits[0] if visits else self._events[0][0]
            facts = {
                "value": "NaN" if flaws & Flaw.NAN else "inf",
                "operation": name.rpartition("::")[2],
                "input_peak": visit.input_peak,
                "gradient_peak": _peak(filter(lambda gradient: gradient is not None, received)),
                "dtype": visit.dtype,
            }
            self._in_backward = Origin(visit.layer, facts=facts)


def _made_up_gradient(output: torch.Tensor) -> torch.Tensor:
    """Not a constant, which a softmax or a normalisation would turn into zeros."""
    return torch.randn_like(output) / max(1, output.numel())


def _next_node() -> int:
    return torch._C._autograd._get_sequence_nr()
