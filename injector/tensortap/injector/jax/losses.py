"""Finds a loss among the results of a jitted function."""

from __future__ import annotations

import linecache
import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from tensortap.injector.jax.dataflow import SCAN_INPUT, Dataflow, Operation

_LOSS = re.compile(r"loss|entropy|(?<![a-z])(nll|mse|xent|cost)(?![a-z])", re.IGNORECASE)
#: The last operation of a loss. That of a perplexity or a root mean square is none of these.
_ENDINGS = frozenset({"div", "mul", "add", "sub", "neg", "reduce_sum"})
#: What a mean over devices or over the iterations of a scan is made of, beside copies and a running sum.
_AVERAGING = frozenset({"reduce_sum", "psum", "psum2", "psum_invariant", "div", "mul"})


class Returned(NamedTuple):
    """A result that holds `value`: by itself, or added to the input `total`, as Flax's metrics keep it."""

    value: int
    output: int
    total: int | None = None


def returned(flow: Dataflow) -> Iterator[Returned]:
    for output, value in enumerate(flow.outputs):
        if flow.is_float(value):
            value = flow.origin(value)
            yield Returned(value, output)
            if (maker := flow.makers.get(value)) and maker.name == "add" and not flow.shape(value):
                first, second = map(flow.origin, maker.inputs)
                for total, added in ((first, second), (second, first)):
                    if flow.is_input(total) and flow.types[total].dtype.itemsize >= 4:
                        yield Returned(added, output, total)


def find(flow: Dataflow, loss: int) -> Returned | None:
    """The result that holds the value that was differentiated."""
    found = [one for one in returned(flow) if one.value == flow.origin(loss)]
    return min(found, key=lambda one: one.total is not None, default=None)


def find_mean(flow: Dataflow, loss: int) -> Returned | None:
    """The result that the fewest steps of averaging lead to, from a loss in the body of a scan or a `shard_map`."""
    distances = {flow.origin(loss): 0}
    for operation in flow.operations:
        for place, value in enumerate(operation.inputs):
            if value in distances and _is_averaging(flow, operation):
                result = operation.outputs[place if len(operation.outputs) > 1 else 0]  # a `psum` may take many
                distances[result] = distances[value] + 1
    found = [(distances[value], output) for output, value in enumerate(flow.outputs) if value in distances]
    return next((Returned(flow.outputs[output], output) for _, output in sorted(found)), None)


def find_by_name(flow: Dataflow, paths: Sequence[str], not_from: Collection[int] = ()) -> Returned | None:
    """The first scalar result that the script calls a loss: by its key, or in the code that computes it.

    It must have a slope in the inputs, which an accuracy has not, and must not be computed from `not_from`.
    """
    results = list(returned(flow))
    running = {one.output for one in results if one.total is not None}
    scalars = [
        one for one in results if not flow.shape(one.value) and (one.total is not None) == (one.output in running)
    ]
    candidates = []
    for one in scalars:
        if (maker := flow.makers.get(one.value)) and maker.name in _ENDINGS:
            sources = flow.sources([one.value], flow.is_float)
            if sources.isdisjoint(not_from) and any(flow.is_input(x) and flow.shape(x) for x in sources):
                candidates.append(one)
    by_key = [one for one in candidates if one.output < len(paths) and _LOSS.search(paths[one.output])]
    by_key.sort(key=lambda one: len(paths[one.output]))  # `loss` before `kl_loss`
    return next(iter(by_key or [one for one in candidates if _is_called_a_loss(flow.makers[one.value])]), None)


def is_a_sum(flow: Dataflow, loss: int) -> bool:
    """Whether it grows with the size of the batch, unlike a mean."""
    maker = flow.makers.get(flow.origin(loss))
    if maker is not None and maker.name == "neg":
        return is_a_sum(flow, maker.inputs[0])
    return maker is not None and maker.name == "reduce_sum"


def _is_averaging(flow: Dataflow, operation: Operation) -> bool:
    if operation.name == "add":
        return any(_is_carried(flow, value) for value in operation.inputs)
    return operation.name in _AVERAGING or flow.is_copy(operation)


def _is_carried(flow: Dataflow, value: int) -> bool:
    while (maker := flow.makers.get(value)) and maker.name == "convert_element_type":
        value = maker.inputs[0]
    return maker is not None and maker.name == SCAN_INPUT


def _is_called_a_loss(operation: Operation) -> bool:
    own = [frame for frame in operation.frames() if frame.origin == "script"][:1]
    return any(_LOSS.search(f"{frame.function} {linecache.getline(frame.path, frame.line)}") for frame in own)
