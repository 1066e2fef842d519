"""Finds the updates that a session's run will make, whichever optimizer or script built them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence, Set
from typing import Any, NamedTuple

import tensorflow as tf

_WRITES = re.compile(r"Apply|Assign|Scatter(?!Nd$)")
_OPTIMIZER = re.compile(r"Apply(\w+)")


class Gradients(NamedTuple):
    """One call of `tf.gradients`. The pairs are (gradient, source)."""

    losses: list[Any]
    pairs: list[tuple[Any, Any]]


class TrainOp(NamedTuple):
    """`fetches` has lists of `gradients`, one for each variable, of `losses`, and of at most one `rate`."""

    kind: str
    variables: list[Any]
    fetches: dict[str, list[Any]]


def train_ops(graph: Any, known: Sequence[Gradients], fetches: Set[Any], fed: Set[Any]) -> list[TrainOp]:
    running = _needed(fetches, fed)
    variables = {v.op: v for v in graph.get_collection(tf.compat.v1.GraphKeys.GLOBAL_VARIABLES)}
    writes = {_source(op.inputs[0]): op for op in running if op.inputs and _WRITES.search(op.type)}
    found = []
    for gradients in known:
        pairs = []
        for gradient, source in gradients.pairs:
            variable = source if isinstance(source, tf.Variable) else variables.get(_source(source))
            parts = [gradient.indices, gradient.values] if isinstance(gradient, tf.IndexedSlices) else [gradient]
            if gradient is None or variable is None or variable.op not in writes:
                continue
            if parts[-1].op in running and _cost_nothing(graph, parts, running, fed):
                pairs.append((parts if len(parts) > 1 else gradient, variable))
        if pairs:
            appliers = [op for _, variable in pairs if _OPTIMIZER.search((op := writes[variable.op]).type)]
            rates = [rate for op in appliers[:1] for rate in _rates(op)]
            wanted = {"gradients": [gradient for gradient, _ in pairs], "losses": gradients.losses, "rate": rates}
            for name in ("losses", "rate"):
                wanted[name] = wanted[name] if _cost_nothing(graph, wanted[name], running, fed) else []
            kind = appliers[0].type.partition("Apply")[2] if appliers else ""
            found.append(TrainOp(kind, [variable for _, variable in pairs], wanted))
    return found


def _needed(fetches: Iterable[Any], fed: Set[Any]) -> set[Any]:
    """The operations that a run executes."""
    needed: set[Any] = set()
    pending = list(fetches)
    while pending:
        item = pending.pop()
        if item not in fed and (op := item if isinstance(item, tf.Operation) else item.op) not in needed:
            needed.add(op)
            pending += [*op.inputs, *op.control_inputs]
    return needed


def _cost_nothing(graph: Any, tensors: list[Any], running: Set[Any], fed: Set[Any]) -> bool:
    """Whether fetching these too needs no further feed, draws no random number and changes no state."""
    if not all(isinstance(tensor, tf.Tensor) and graph.is_fetchable(tensor.op) for tensor in tensors):
        return False
    added = _needed((tensor for tensor in tensors if tensor.op not in running), fed) - running
    return not any(op.type == "Placeholder" or (op.op_def.is_stateful and op.type != "ReadVariableOp") for op in added)


def _source(tensor: Any) -> Any:
    """The variable's operation, behind a read of it."""
    op = getattr(tensor, "op", None)
    while op is not None and op.type in ("Identity", "ReadVariableOp", "Switch", "RefSwitch"):
        op = op.inputs[0].op
    return op


def _rates(op: Any) -> list[Any]:
    names = [argument.name for argument in op.op_def.input_arg]
    return [op.inputs[names.index(name)] for name in ("lr", "alpha") if name in names][:1]
