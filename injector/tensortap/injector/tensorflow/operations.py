"""Walking a graph that runs in a session."""

from __future__ import annotations

from collections.abc import Iterable, Set
from typing import Any

import tensorflow as tf

READS_NO_VALUES = {"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"}


def needed(fetches: Iterable[Any], fed: Set[Any]) -> set[Any]:
    """The operations that a run executes."""
    found: set[Any] = set()
    pending = list(fetches)
    while pending:
        item = pending.pop()
        if item not in fed and (op := item if isinstance(item, tf.Operation) else item.op) not in found:
            found.add(op)
            pending += [*op.inputs, *op.control_inputs]
    return found


def source(tensor: Any) -> Any:
    """The variable's operation, behind a read of it."""
    op = getattr(tensor, "op", None)
    while op is not None and op.type in ("Identity", "ReadVariableOp", "Switch", "RefSwitch"):
        op = op.inputs[0].op
    return op


def readers(tensor: Any) -> list[Any]:
    """The operations that use its values."""
    return [reader for reader in tensor.consumers() if reader.type not in READS_NO_VALUES]
