"""What a jitted function does: which of its arguments it trains or evaluates, and where their results are."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any

from jax.extend.core import Var

from tensortap.injector.jax import losses, marks
from tensortap.injector.jax.dataflow import SCAN_OUTPUT, SHARD_INPUT, Dataflow, size_of
from tensortap.injector.jax.marks import Differentiated, Optimizer
from tensortap.injector.jax.replay import Replay

#: What may lie between a parameter and its new value, beside copies and branches.
_ELEMENTWISE = frozenset({"add", "sub", "mul", "div", "select_n", "clamp", "max", "min"})
#: A loss that a step does not return is computed again at every step, if that takes no longer than this.
_CHEAP_SECONDS = 5e-4
#: Each step of a scan is written from Python.
_MOST_STEPS = 100_000
_FROM_PYTHON = "Call the jitted step from a Python loop to record it."
_LOOP_NAMES = {"scan": "a reversed jax.lax.scan", "while": "jax.lax.while_loop or fori_loop", "cond": "jax.lax.cond"}


class TracedPass:
    """A backward pass with respect to arguments of the function. Lists are in the order of the forward pass.

    Attributes:
        parameters, batch: Inputs.
        steps: The updates that one call makes. A scan over batches makes several.
        is_enclosed: Whether it is in the body of a scan or of a `shard_map`.
        is_partial: Whether a scan makes several such passes for each update.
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
        #: Under `pmap`, these lack the axis of the devices.
        self.inner_shapes = tuple(map(flow.shape, mark.parameters))
        self.loss: int = mark.loss
        all_gradients = {x for one in same for x in one.gradients if x is not None}
        gradients = [mark.gradients[one] for one in order]
        is_whole = len(same) == 1 and None not in gradients and tuple(map(flow.shape, gradients)) == self.shapes
        self.gradients: list[int] = gradients if is_whole else []
        outputs = {value: output for output, value in enumerate(flow.outputs)}
        self.returned_gradients = [outputs[x] for x in self.gradients] if outputs.keys() >= set(gradients) else []
        distances = _distances(flow, self.parameters, all_gradients)
        self.updated = _new_values(flow, self.parameters, distances)
        new_values = [flow.outputs[output] for output in self.updated if output is not None]
        self.updates = not all_gradients.isdisjoint(flow.sources(new_values))
        self.steps = _steps_in_scans(flow, distances) if self.updates else 1
        self.is_partial = flow.repeats[self.loss] > self.steps
        makers = {flow.makers[x].name for x in flow.sources([self.loss]) if x in flow.makers}
        self.is_enclosed = flow.repeats[self.loss] > 1 or SHARD_INPUT in makers
        tensors = [x for x in flow.outputs if flow.shape(x) in self.shapes]
        self.gives_gradients = not all_gradients.isdisjoint(flow.sources(tensors))
        self.returned_loss = (
            losses.find(flow, self.loss)
            or (losses.find_mean(flow, self.loss) if self.is_enclosed else None)
            or losses.find_by_name(flow, paths, all_gradients)
        )
        self.batch = batch_of(flow, self.loss, self.parameters)
        self.batch_elements = size_of(flow, self.batch)
        self.is_a_sum = losses.is_a_sum(flow, self.loss)
        self.optimizer: Optimizer | None = None

    @functools.cached_property
    def replay(self) -> Replay:
        """Gives the loss, and then the gradients."""
        return Replay(self.flow, [self.loss, *self.gradients])

    @functools.cached_property
    def first_update(self) -> Replay:
        """Gives the parameters after the first of the `steps`."""
        values = [
            old if output is None else self.flow.origin(self.flow.outputs[output])
            for old, output in zip(self.parameters, self.updated, strict=True)
        ]
        return Replay(self.flow, values)

    @property
    def returns_each_loss(self) -> bool:
        """Whether the leading axes of the loss that is returned count the `steps`."""
        shape = self.flow.shape(self.flow.outputs[self.returned_loss.output]) if self.returned_loss else ()
        return self.steps in itertools.accumulate(shape, operator.mul)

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
        names = [name for name, replay in replays.items() if not replay.obstacle and replay.seconds <= _CHEAP_SECONDS]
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
        self.has_marks = bool(flow.differentiated or flow.enclosing)
        self.why_hidden = _why_loop_is_hidden(self.passes) if self.passes else _why_hidden(flow, bool(passes))
        self.evaluation: Evaluation | None = None
        if not (self.passes or self.why_hidden) and (loss := losses.find_by_name(flow, paths)):
            self.evaluation = Evaluation(flow, loss)
        self.calls = 0

    def _claim_optimizers(self) -> None:
        """The updates that were traced last are this function's, in the order of its passes."""
        for one in reversed([one for one in self.passes if one.updates]):
            for place, optimizer in reversed(list(enumerate(marks.optimizers))):
                if optimizer.shapes and not Counter(optimizer.shapes) - Counter(one.inner_shapes):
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


def _distances(flow: Dataflow, parameters: Sequence[int], gradients: set[int]) -> dict[int, dict[int, int]]:
    """For each value, the parameters that lead to it by elementwise operations, with the fewest that each takes."""
    distances: dict[int, dict[int, int]] = {value: {value: 0} for value in parameters}
    for operation in flow.operations:
        is_copy = flow.is_copy(operation)
        if not (is_copy or operation.name in _ELEMENTWISE or operation.name == "cond"):
            continue
        if len(operation.outputs) != 1 or (result := operation.outputs[0]) in gradients:
            continue
        for source in operation.inputs:
            if is_copy or flow.shape(source) == flow.shape(result):
                for parameter, distance in distances.get(source, {}).items():
                    own = distances.setdefault(result, {})
                    further = distance if is_copy else distance + 1
                    own[parameter] = min(own.get(parameter, further), further)
    return distances


def _new_values(flow: Dataflow, parameters: Sequence[int], distances: dict[int, dict[int, int]]) -> list[int | None]:
    """For each parameter, the output that is nearest to it. Its moving average is further away."""
    reached = [
        (distance, output, parameter)
        for output, value in enumerate(flow.outputs)
        for parameter, distance in distances.get(value, {}).items()
        if distance and flow.shape(value) == flow.shape(parameter)
    ]
    nearest = {parameter: output for _, output, parameter in sorted(reached, reverse=True)}
    return [nearest.get(parameter) for parameter in parameters]


def _steps_in_scans(flow: Dataflow, distances: dict[int, dict[int, int]]) -> int:
    """The product of the lengths of the scans that changed parameters come out of."""
    lengths = {
        id(one.site): one.site.params["length"]
        for one in flow.operations
        if one.name == SCAN_OUTPUT and any(distances.get(one.inputs[0], {}).values())
    }
    return int(math.prod(lengths.values()))


def _why_loop_is_hidden(passes: Sequence[TracedPass]) -> str:
    longest = max(passes, key=lambda one: one.steps)
    if longest.steps == 1:
        return ""
    if len(passes) > 1:
        return f"One jax.lax.scan trains several models. {_FROM_PYTHON}"
    if longest.steps > _MOST_STEPS:
        return f"One call makes {longest.steps:,} steps in jax.lax.scan. Make at most {_MOST_STEPS:,} in a call."
    if not longest.returns_each_loss:
        return (
            "It makes several steps in jax.lax.scan or fori_loop, and does not return the loss of each. Return the "
            "losses that the scan has stacked, or call the jitted step from a Python loop."
        )
    return ""


def _why_hidden(flow: Dataflow, has_passes: bool) -> str:
    if flow.enclosing:
        name = _LOOP_NAMES.get(flow.enclosing[0], flow.enclosing[0])
        return f"The gradients are taken inside {name}, whose values cannot be read without changing the compiled step."
    if not has_passes and any(len(mark.keys) > 1 for mark in flow.differentiated):
        return "What it differentiates is computed inside it. Pass the parameters to it as arguments."
    return ""
