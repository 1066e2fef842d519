"""Graphs that are run in sessions: plain ones, monitored ones, and those of an Estimator.

Nothing is added to such a graph, since the seeds of its random operations depend on how many operations it has. A run
that trains is given more fetches instead, and the weights are read in runs of their own.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.client.session import BaseSession
from tensorflow.python.ops import gradients_util

from tensortap.injector.host.arrays import Rows, widened
from tensortap.injector.host.log import Log
from tensortap.injector.host.observer import Update
from tensortap.injector.host.reports import ACTIVATIONS, WEIGHTS, Report
from tensortap.injector.host.scope import Scope
from tensortap.injector.patches import patch
from tensortap.injector.tensorflow.train_ops import Gradients, TrainOp, train_ops

Function = Callable[..., Any]
_PART = "sessions"
#: The attribute of a graph that holds its `_Graph`, which refers to the graph and so cannot be kept anywhere else.
_KEPT = "_tensortap"


def install(undo: ExitStack, scope: Scope) -> None:
    sessions = _Sessions(scope)
    patch(undo, gradients_util, "_GradientsHelper", sessions.gradients)
    patch(undo, BaseSession, "run", sessions.run)


class _Graph:
    def __init__(self) -> None:
        self.gradients: list[Gradients] = []
        self.runs: dict[tuple[frozenset[Any], frozenset[Any]], list[TrainOp]] = {}


class _Named:
    """Stands for a variable, or an optimizer, in all graphs: an Estimator builds a new one for each call of `train`."""

    def __init__(self, name: str, shape: Sequence[int]) -> None:
        self.name, self.shape = name, shape


class _Fetched:
    """The back end for arrays that a run has returned. `weights` reads the variables, once, if they are asked for."""

    def __init__(self, weights: Callable[[], dict[_Named, Any]]) -> None:
        self._weights = functools.cache(weights)

    def context(self) -> None:
        return None

    def replica(self) -> tuple[int, int]:
        return 0, 1

    def tensor(self, value: Any) -> Any:
        return Rows(*value) if isinstance(value, list) else np.asarray(value)

    def read(self, variable: Any) -> Any:
        value = self._weights().get(variable)
        return None if value is None else np.asarray(value)

    def mean(self, tensor: Any) -> Any:
        return np.mean(tensor)

    def rows(self, tensor: Any) -> Any:
        return None

    def energies(self, tensors: Sequence[Any]) -> Any:
        return np.array([np.einsum("i,i->", flat := widened(tensor).reshape(-1), flat) for tensor in tensors])

    def send(self, report: Report) -> None:
        report.deliver(dict)


class _Sessions:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._names: dict[Any, _Named] = {}

    def gradients(self, original: Function) -> Function:
        @functools.wraps(original)
        def _GradientsHelper(ys: Any, xs: Any, *args: Any, **kwargs: Any) -> Any:
            gradients = original(ys, xs, *args, **kwargs)
            graph = tf.compat.v1.get_default_graph()
            if not graph.building_function:
                pairs = list(zip(gradients, xs if isinstance(xs, list | tuple) else [xs], strict=False))
                losses = list(ys) if isinstance(ys, list | tuple) else [ys]
                setattr(graph, _KEPT, kept := getattr(graph, _KEPT, None) or _Graph())
                kept.gradients.append(Gradients(losses, pairs))
            return gradients

        return _GradientsHelper

    def run(self, original: Function) -> Function:
        scope = self._scope

        @functools.wraps(original)
        def run(session: Any, /, fetches: Any, feed_dict: Any = None, *args: Any, **kwargs: Any) -> Any:
            kept = getattr(session.graph, _KEPT, None)
            updates = kept and scope.guard(_PART, _updates_in, session.graph, kept, fetches, feed_dict)
            if not updates:
                return original(session, fetches, feed_dict, *args, **kwargs)
            variables = {self._named(v.name, v.shape): v for one in updates for v in one.variables}

            def weights() -> dict[_Named, Any]:
                return dict(zip(variables, original(session, list(variables.values())), strict=True))

            before = scope.guard(_PART, self._weights_if_due, weights) or {}
            result, fetched = original(session, [fetches, [one.fetches for one in updates]], feed_dict, *args, **kwargs)
            for update, values in zip(updates, fetched, strict=True):
                scope.guard(_PART, self._report, update, values, _Fetched(before.copy), _Fetched(weights))
            return result

        return run

    def _weights_if_due(self, weights: Callable[[], dict[_Named, Any]]) -> dict[_Named, Any]:
        receivers = self._scope.observer.receivers
        return weights() if WEIGHTS in receivers.parts.due(receivers.training.rounds.expect(None, 0)[1]) else {}

    def _report(self, train_op: TrainOp, values: dict[str, Any], before: _Fetched, after: _Fetched) -> None:
        observer = self._scope.observer
        if observer.receivers.parts.ever_due(ACTIVATIONS):
            observer.recorder.gap("Activations and evaluation", "A session's graph has no layers and no modes.")
        variables = [self._named(variable.name, variable.shape) for variable in train_op.variables]
        pairs = list(zip(values["gradients"], variables, strict=True))
        loss = np.asarray(sum(np.sum(part) for part in values["losses"])) if values["losses"] else None
        optimizer = self._named(" ".join([train_op.kind, *(variable.name for variable in variables)]), ())
        update = Update(optimizer, train_op.kind, pairs, next(iter(values["rate"]), None))
        observer.backward(before, Log(None), loss, pairs)
        observer.before_update(before, update)
        observer.after_update(after, update)

    def _named(self, name: str, shape: Any) -> _Named:
        key = name, tuple(shape)
        return self._names.get(key) or self._names.setdefault(key, _Named(*key))


def _updates_in(graph: Any, kept: _Graph, fetches: Any, feeds: Any) -> list[TrainOp]:
    run = frozenset(_elements(graph, fetches)), frozenset(_elements(graph, list(feeds or ())))
    if run not in kept.runs:
        kept.runs[run] = train_ops(graph, kept.gradients, *run)
    return kept.runs[run]


def _elements(graph: Any, item: Any) -> Iterator[Any]:
    """The session has its own words for a bad fetch or feed."""
    if isinstance(item, tf.SparseTensor | tf.RaggedTensor | tf.IndexedSlices):
        item = tf.nest.flatten(item, expand_composites=True)
    if isinstance(item, Mapping | list | tuple):
        for part in item.values() if isinstance(item, Mapping) else item:
            yield from _elements(graph, part)
    else:
        with suppress(TypeError, ValueError, KeyError):
            yield graph.as_graph_element(item)
