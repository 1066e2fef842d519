"""Sending a transfer from a graph: one callback at each run, and one more, in a branch, for each part that it asks for.

The step stays one graph. A second one for the steps that are saved would have random generators of its own.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import tensorflow as tf
from tensorflow.python.saved_model import save_context

from tensortap.injector.graph.transfers import (
    ACTIVATIONS,
    BATCH,
    GRADIENTS,
    GraphCallbacks,
    Packing,
    Tensors,
    Transfer,
    converted,
)
from tensortap.injector.graph.wrappers import Result
from tensortap.injector.tensorflow.operations import SCOPE, behind_identities
from tensortap.injector.tensorflow.recompute import Recomputer, is_product, is_pure

#: The attribute of a graph that holds the end of its latest transfer.
_LATEST = "_tensortap_latest"


class Sender(Protocol):
    """The methods of `TensorFlowBackend` that the modules below it call."""

    def send(self, transfer: Transfer) -> None: ...

    def gap(self, what: str, reason: str) -> None: ...

    def guard(self, part: str, work: Callable[..., Result], *args: Any) -> Result | None: ...


def is_watchable() -> bool:
    """Whether callbacks may be added. A SavedModel must not hold any, and sessions are watched when they run."""
    return bool(tf.compat.v1.executing_eagerly_outside_functions()) and not save_context.in_save_context()


def has_transfers(graph: Any) -> bool:
    return hasattr(graph, _LATEST)


def to_array(value: Any) -> Any:
    """An array that shares the memory of a CPU tensor. TensorFlow does not write to memory still referred to."""
    return np.asarray(value._numpy() if hasattr(value, "_numpy") else value)


def leaving_fusions_alone(transfer: Transfer) -> Transfer:
    graph = tf.compat.v1.get_default_graph()
    parts = dict(transfer.parts)

    def recomputed(name: str, is_copied: Callable[[Any], bool]) -> None:
        if name in parts:
            parts[name] = lambda: converted(transfer.parts[name](), Recomputer(graph, is_copied).copy)

    recomputed(GRADIENTS, is_product)
    recomputed(ACTIVATIONS, is_pure)
    recomputed(BATCH, is_pure)
    return Transfer(transfer.receiver, transfer.numbers, parts)


def send(transfer: Transfer) -> None:
    """Adds a transfer's callbacks, after those of the one before. `tf.function` orders only reads and writes."""
    callbacks = GraphCallbacks(transfer)
    graph = tf.compat.v1.get_default_graph()
    packing, numbers = Packing.of(transfer.numbers)

    def receive_numbers(*arrays: Any) -> Any:
        tickets = callbacks.open(packing.restore(arrays))
        return np.bool_(any(tickets)), np.array(tickets, np.int32)

    def send_parts() -> Any:
        latest = tf.ensure_shape(tickets, [len(transfer.parts)])
        for (name, part), ticket in zip(transfer.parts.items(), tf.unstack(latest), strict=True):
            with tf.control_dependencies([latest]):
                latest = _send_part(callbacks, ticket, name, part)
        with tf.control_dependencies([latest]):
            return tf.constant(True)

    with tf.name_scope(SCOPE):
        with tf.control_dependencies(getattr(graph, _LATEST, [])):
            latest, tickets = tf.numpy_function(receive_numbers, numbers, (tf.bool, tf.int32))
        if transfer.parts:
            latest.set_shape([])
            latest = tf.cond(latest, send_parts, lambda: tf.constant(False))
            _keep_whole(latest)
    setattr(graph, _LATEST, [latest])


def _keep_whole(result: Any) -> None:
    """Keeps TensorFlow from inlining both branches, and walking through the one not taken at every step."""
    behind_identities(result).op._set_attr("_lower_using_switch_merge", tf.compat.v1.AttrValue(b=False))


def _send_part(callbacks: GraphCallbacks, ticket: Any, name: str, part: Callable[[], Tensors]) -> Any:
    def branch() -> Any:
        packing, tensors = Packing.of(part())

        def add(ticket: Any, *arrays: Any) -> Any:
            callbacks.add(int(ticket), name, packing.restore([np.asarray(array) for array in arrays]))
            return ticket

        return tf.ensure_shape(tf.numpy_function(add, [ticket, *tensors], tf.int32), [])

    return tf.cond(ticket > 0, branch, lambda: ticket)
