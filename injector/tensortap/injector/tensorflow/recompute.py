"""Reading a tensor of a graph without changing how the graph is optimized.

An operation whose result has one reader may be fused with that reader, and chains of sums or products are reordered.
Either changes the rounding, and a second reader would prevent it. So such results are computed again, in a branch, from
tensors that are there anyway.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf

from tensortap.injector.tensorflow.operations import READS_NO_VALUES

_REORDERED = {"Mul", "Add", "AddV2", "AddN"}
#: The longest chain that is computed again. No fusion spans more operations.
_DEEPEST = 48


class Recomputer:
    """Makes its copies in the default graph, which is a branch within `graph`."""

    def __init__(self, graph: Any, may_vanish: Callable[[Any], bool]) -> None:
        self._graph, self._may_vanish = graph, may_vanish
        self._copies: dict[Any, Any] = {}

    def copy(self, tensor: Any, depth: int = 0) -> Any:
        if getattr(tensor, "graph", None) is not self._graph:
            return tensor
        tensor = _behind_identities(tensor)
        operation = tensor.op
        if depth > _DEEPEST or not (operation.type == "Const" or self._may_vanish(tensor)):
            return tensor
        if operation not in self._copies:
            inputs = [self.copy(source, depth + 1) for source in operation.inputs]
            attributes = {name: value for name, value in operation.node_def.attr.items() if not name.startswith("_")}
            with tf.device(operation.device or None):
                self._copies[operation] = tf.compat.v1.get_default_graph()._create_op_internal(
                    operation.type, inputs, [output.dtype for output in operation.outputs], attrs=attributes
                )
        return self._copies[operation].outputs[tensor.value_index]


def may_be_reordered(tensor: Any) -> bool:
    """All that can become of a gradient, whose readers are an optimizer's arithmetic."""
    return tensor.op.type in _REORDERED


def may_be_fused(results: Iterable[Any]) -> Callable[[Any], bool]:
    """Only readers that lead to `results` count, since the others are pruned before anything is fused."""
    readers: dict[str, set[Any]] = defaultdict(set)
    pending, seen = [_behind_identities(result).op for result in results if tf.is_symbolic_tensor(result)], set()
    while pending:
        if (operation := pending.pop()) not in seen and operation.type not in READS_NO_VALUES:
            seen.add(operation)
            for source in map(_behind_identities, operation.inputs):
                readers[source.name].add(operation)
                pending.append(source.op)
    return lambda tensor: len(readers[tensor.name]) <= 1 and _is_repeatable(tensor.op)


def operands(tensor: Any, depth: int = 0) -> Iterator[Any]:
    """The tensor or, if it may be reordered, what it is made of. Short of overflow, it is finite if they are."""
    if not tf.is_symbolic_tensor(tensor) or depth > 3 or not may_be_reordered(tensor := _behind_identities(tensor)):
        yield tensor
    else:
        for source in tensor.op.inputs:
            yield from operands(source, depth + 1)


def _behind_identities(tensor: Any) -> Any:
    while tensor.op.type in ("Identity", "IdentityN"):
        tensor = tensor.op.inputs[tensor.value_index]
    return tensor


def _is_repeatable(operation: Any) -> bool:
    calls_a_function = any(attribute.type in ("func", "list(func)") for attribute in operation.op_def.attr)
    return not (operation.op_def.is_stateful or calls_a_function or operation.type.startswith("Placeholder"))
