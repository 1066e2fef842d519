"""Reading a tensor of a graph without changing how the graph is optimized.

An operation whose result has one reader may be fused with that reader, and a fused kernel rounds differently. A second
reader would prevent the fusion. So such results are computed again, from tensors that have several readers anyway.
"""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tensortap.injector.tensorflow.operations import readers

#: The longest chain that is computed again. No fusion spans more operations.
_DEEPEST = 48


class Recomputer:
    """Makes its copies in the default graph, which is a branch within `graph`."""

    def __init__(self, graph: Any) -> None:
        self._graph = graph
        self._copies: dict[Any, Any] = {}

    def copy(self, tensor: Any, depth: int = 0) -> Any:
        if getattr(tensor, "graph", None) is not self._graph or depth > _DEEPEST or not _may_be_fused(tensor):
            return tensor
        operation = tensor.op
        if operation not in self._copies:
            inputs = [self.copy(source, depth + 1) for source in operation.inputs]
            attributes = {name: value for name, value in operation.node_def.attr.items() if not name.startswith("_")}
            with tf.device(operation.device or None):
                self._copies[operation] = tf.compat.v1.get_default_graph()._create_op_internal(
                    operation.type, inputs, [output.dtype for output in operation.outputs], attrs=attributes
                )
        return self._copies[operation].outputs[tensor.value_index]


def _may_be_fused(tensor: Any) -> bool:
    operation = tensor.op
    calls_a_function = any(attribute.type in ("func", "list(func)") for attribute in operation.op_def.attr)
    if operation.op_def.is_stateful or calls_a_function or operation.type.startswith("Placeholder"):
        return False
    others = [reader for reader in readers(tensor) if "tensortap" not in reader.name]
    return len(others) <= 1 or operation.type == "Const"
