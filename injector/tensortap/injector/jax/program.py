"""What a jitted function does: which of its arguments it trains or evaluates, and where their results are."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any

from jax.extend.core import Var

from tensortap.injector.jax import losses, marks
from tensortap.injector.jax.dataflow import Dataflow, Replay, size_of
from tensortap.injector.jax.marks import Differentiated, Optimizer

#: What may lie between a parameter and its new value.
_ELEMENTWISE = frozenset(
    {"add", "sub", "mul", "div", "select_n", "clamp", "max", "min", "cond"}
    | {"convert_element_type", "copy", "copy_p", "sharding_constraint", "reshard"}
)
#: A loss that a step does not return is computed again at every step, if that takes no longer than this.
_CHEAP_SECONDS = 5e-4
_IN_A_LOOP = (
    "The gradients are taken inside jax.lax.{}, whose values cannot be read without changing the compiled step. "
    "Call the jitted step from a Python loop to record it."
)
_PER_DEVICE = (
    "The gradients are taken inside jax.pmap or jax.shard_map, whose values cannot be read without changing the "
    "compiled step. A jax.jit of sharded arrays is recorded."
)
_WHY_ENCLOSED = {
    "scan": _IN_A_LOOP.format("scan or fori_loop"),
    "while": _IN_A_LOOP.format("while_loop or fori_loop"),
    "shard_map": _PER_DEVICE,
    "xla_pmap": _PER_DEVICE,
}


class TracedPass:
    """A backward pass with respect to arguments of the function. Lists are in the order of the forward pass.

    Attributes:
        parameters, batch: Inputs.
        updated: For each parameter, the output that is its new value, if there is one.
        gradients: Values. Empty if the step combines several passes, or takes one for each sample.
        returned_gradients: The outputs that are the gradients, if all are.
    """

    def __init__(self, flow: Dataflow, same: Sequence[Differentiated], paths: Sequence[str]) -> None:
        mark = same[0]
        first_uses = {x: place for place, one in reversed(list(enumerate(flow.operations))) for x in one.inputs}
        order = sorted(
            range(len(mark.keys)), key=lambda one: first_uses.get(mark.parameters[one], len(flow.operations))
        )
        self.flow = flow
        self.keys = tuple(mark.keys[one] for one in order)
        self.parameters: list[int] = [flow.origin(mark.parameters[one]) for one in order]
        self.shapes = tuple(map(flow.shape, self.parameters))
        self.loss: int = mark.loss
        all_gradients = {x for one in same for x in one.gradients if x is not None}
        gradients = [mark.gradients[one] for one in order]
        is_whole = len(same) == 1 and None not in gradients and tuple(map(flow.shape, gradients)) == self.shapes
        self.gradients: list[int] = gradients if is_whole else []
        outputs = {value: output for output, value in enumerate(flow.outputs)}
        self.returned_gradients = [outputs[x] for x in self.gradients] if outputs.keys() >= set(gradients) else []
        self.updated = _new_values(flow, self.parameters, all_gradients)
        new_values = [flow.outputs[output] for output in self.updated if output is not None]
        self.updates = not all_gradients.isdisjoint(flow.sources(new_values))
        tensors = [x for x in flow.outputs if flow.shape(x) in self.shapes]
        self.gives_gradients = not all_gradients.isdisjoint(flow.sources(tensors))
        self.returned_loss = losses.find(flow, self.loss) or losses.find_by_name(flow, paths, all_gradients)
        self.batch = batch_of(flow, self.loss, self.parameters)
        self.batch_elements = size_of(flow, self.batch)
        self.is_a_sum = losses.is_a_sum(flow, self.loss)
        self.optimizer: Optimizer | None = None

    @functools.cached_property
    def replay(self) -> Replay:
        """Gives the loss, and then the gradients."""
        return Replay(self.flow, [self.loss, *self.gradients])

    @functools.cached_property
    def inputs(self) -> list[int]:
        """Those that the loss and the gradients are computed from."""
        return sorted({*self.replay.inputs, *self.parameters})

    @functools.cached_property
    def elements(self) -> int:
        return size_of(self.flow, self.inputs)

    @functools.cached_property
    def numbers(self) -> tuple[list[str], Replay]:
        """What is computed from the inputs at every step: the `loss` or its running `total`, and the `rate`."""
        wanted = {}
        if self.returned_loss is None:
            wanted["loss"] = self.loss
        elif self.returned_loss.total is not None:
            wanted["total"] = self.returned_loss.total
        is_traced = self.optimizer is not None and isinstance(self.optimizer.rate, Var)
        if self.optimizer and is_traced and (rate := self.flow.value_of(self.optimizer.rate)) is not None:
            wanted["rate"] = rate
        replays = {name: Replay(self.flow, [value]) for name, value in wanted.items()}
        names = [name for name, replay in replays.items() if replay.is_pure and replay.seconds <= _CHEAP_SECONDS]
        return names, Replay(self.flow, [wanted[name] for name in names])


class Evaluation:
    """A function that returns a loss and takes no gradient."""

    def __init__(self, flow: Dataflow, loss: losses.Returned) -> None:
        self.flow = flow
        self.loss = loss
        self.is_a_sum = losses.is_a_sum(flow, loss.value)
        self._shapes = Counter(flow.shape(x) for x in flow.sources([loss.value]) if flow.is_input(x))
        self._rows: dict[marks.Shapes, int | None] = {}

    def rows_for(self, shapes: marks.Shapes) -> int | None:
        """The size of the batch, or 0 if that is unknown. None unless it takes parameters of these shapes."""
        if shapes not in self._rows:
            others = [shape for shape in self._shapes - Counter(shapes) if shape]
            fits = not Counter(shapes) - self._shapes
            largest = max(others, key=lambda shape: (len(shape) > 1, shape[0]), default=(0,))
            self._rows[shapes] = largest[0] if fits else None
        return self._rows[shapes]


class Program:
    """A traced function.

    Attributes:
        why_hidden: Why gradients that it takes cannot be recorded, if they cannot.
        calls: How often it has run.
    """

    def __init__(self, closed: Any) -> None:
        flow = Dataflow(closed)
        paths = closed.jaxpr.debug_info.result_paths or ()
        by_parameters: dict[tuple[int, ...], list[Differentiated]] = {}
        for mark in flow.differentiated:
            if mark.keys and all(x is not None and flow.is_input(flow.origin(x)) for x in mark.parameters):
                by_parameters.setdefault(tuple(map(flow.origin, mark.parameters)), []).append(mark)
        passes = [TracedPass(flow, same, paths) for same in by_parameters.values()]
        self.passes = [one for one in passes if one.updates] or [one for one in passes if one.gives_gradients]
        self._claim_optimizers()
        self.why_hidden = "" if self.passes else _why_hidden(flow, bool(passes))
        self.evaluation: Evaluation | None = None
        if not (self.passes or self.why_hidden) and (loss := losses.find_by_name(flow, paths)):
            self.evaluation = Evaluation(flow, loss)
        self.calls = 0

    def _claim_optimizers(self) -> None:
        """The updates that were traced last are this function's, in the order of its passes."""
        for one in reversed([one for one in self.passes if one.updates]):
            for place, optimizer in reversed(list(enumerate(marks.optimizers))):
                if optimizer.shapes and not Counter(optimizer.shapes) - Counter(one.shapes):
                    one.optimizer = optimizer
                    del marks.optimizers[place]
                    break


def batch_of(flow: Dataflow, loss: int, parameters: Sequence[int]) -> list[int]:
    """The inputs that have as many rows as the last one that the loss needs, apart from parameters and random keys."""
    needed = flow.sources([loss]).difference(parameters)
    data = [x for x in flow.inputs if x in needed and flow.shape(x) and not _is_key(flow, x)]
    return [x for x in data if flow.shape(x)[0] == flow.shape(data[-1])[0]]


def _is_key(flow: Dataflow, value: int) -> bool:
    dtype = str(getattr(flow.types[value], "dtype", "key"))
    return dtype.startswith("key") or (dtype == "uint32" and flow.shape(value)[-1] == 2)


def _new_values(flow: Dataflow, parameters: Sequence[int], gradients: set[int]) -> list[int | None]:
    """For each parameter, the output that the fewest elementwise operations lead to. Its moving average takes more."""
    distances: dict[int, dict[int, int]] = {value: {value: 0} for value in parameters}
    for operation in flow.operations:
        if operation.name in _ELEMENTWISE and len(operation.outputs) == 1 and operation.outputs[0] not in gradients:
            (result,) = operation.outputs
            for source in operation.inputs:
                for parameter, distance in distances.get(source, {}).items():
                    if flow.shape(parameter) == flow.shape(result):
                        own = distances.setdefault(result, {})
                        own[parameter] = min(own.get(parameter, distance + 1), distance + 1)
    reached = [(far, output, one) for output, x in enumerate(flow.outputs) for one, far in distances.get(x, {}).items()]
    nearest = {parameter: output for distance, output, parameter in sorted(reached, reverse=True) if distance}
    return [nearest.get(parameter) for parameter in parameters]


def _why_hidden(flow: Dataflow, has_passes: bool) -> str:
    if flow.enclosing:
        name = flow.enclosing[0]
        other = (
            f"The gradients are taken inside {name}, whose values cannot be read without changing the compiled step."
        )
        return _WHY_ENCLOSED.get(name, other)
    if not has_passes and any(len(mark.keys) > 1 for mark in flow.differentiated):
        return "What it differentiates is computed inside it. Pass the parameters to it as arguments."
    return ""
