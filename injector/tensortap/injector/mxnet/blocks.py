"""Calls of blocks. Those that autograd records go into the log of the next backward pass; the others are evaluation."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

import mxnet as mx

from tensortap.core.kinds import Kind
from tensortap.core.modes import ModeKeys
from tensortap.injector.host.log import Log
from tensortap.injector.host.models import ByIdentity
from tensortap.injector.host.reports import ACTIVATIONS
from tensortap.injector.host.scope import Scope, tensors_in
from tensortap.injector.mxnet.backend import MXNetBackend
from tensortap.injector.mxnet.replay import Graph
from tensortap.injector.mxnet.tree import describe

Function = Callable[..., Any]
_PART = "activations"
#: Of one model before a backward pass. Later calls are not logged, so a script that never runs one holds no more.
_MOST_CALLS, _MOST_TERMS = 8, 64


class Blocks:
    def __init__(self, scope: Scope, backend: MXNetBackend) -> None:
        self._scope, self._backend = scope, backend
        self._recorded = Log(None)
        self._calls: Counter[int] = Counter()
        self._graphs: ByIdentity[Graph] = ByIdentity()
        self._has_parameters: ByIdentity[bool] = ByIdentity()

    def take_recorded(self) -> Log:
        log, self._recorded, self._calls = self._recorded, Log(None), Counter()
        return log

    def call(self, original: Function) -> Function:
        thread = self._scope.thread

        @functools.wraps(original)
        def __call__(block: Any, /, *args: Any) -> Any:
            if isinstance(block, mx.gluon.loss.Loss):
                return self._call_loss(original, block, args)
            if thread.logs:
                return self._call_layer(original, block, args)
            if thread.depth or not self._is_model_call(block, args):
                return original(block, *args)
            return self._call_model(original, block, args)

        return __call__

    def get_graph(self, original: Function) -> Function:
        thread, backend = self._scope.thread, self._backend

        @functools.wraps(original)
        def _get_graph(block: Any, /, *args: Any) -> Any:
            if block._cached_graph or backend.tracing is not None or not self._is_model_call(block, ()):
                return original(block, *args)
            outer, backend.tracing = thread.logs, object()
            thread.logs = [log := Log(backend.tracing)]
            try:
                graph = original(block, *args)
            finally:
                thread.logs, backend.tracing = outer, None
            if log.crossings:
                self._scope.guard(_PART, lambda: self._graphs.put(block, Graph(log.crossings, graph[0])))
            return graph

        return _get_graph

    def _is_model_call(self, block: Any, args: tuple[Any, ...]) -> bool:
        """Not the transforms of a data loader, whose workers must not start a recorder, and not a call on symbols."""
        has_parameters = self._has_parameters.get(block)
        if has_parameters is None:
            has_parameters = self._has_parameters.put(block, any(one.variables for one in describe(block)))
        return has_parameters and not any(isinstance(x, mx.sym.Symbol) for x in args)

    def _call_model(self, original: Function, block: Any, args: tuple[Any, ...]) -> Any:
        scope, recording = self._scope, mx.autograd.is_recording()
        if not recording and self._backend.postponed:
            scope.guard("backward passes", self._backend.catch_up)
        self._calls[id(block)] += recording
        log = self._recorded if recording and self._calls[id(block)] <= _MOST_CALLS else Log(None)
        scope.thread.logs = [log] if recording or scope.guard(_PART, self._evaluation_is_due) else []
        try:
            result = self._call_layer(original, block, args)
        finally:
            scope.thread.logs = []
        if not recording:
            scope.thread.inferred = True
            scope.guard("evaluation", scope.observer.forward, self._backend, log, ModeKeys.EVAL)
        return result

    def _evaluation_is_due(self) -> bool:
        """Otherwise nothing holds on to the activations, which evaluation frees as it goes."""
        receivers = self._scope.observer.receivers
        return bool(receivers.run(receivers.inference.expect, ModeKeys.EVAL, 0))

    def _call_layer(self, original: Function, block: Any, args: tuple[Any, ...]) -> Any:
        scope, backend = self._scope, self._backend
        scope.guard(_PART, scope.cross, backend, block, False, args, describe)
        scope.thread.depth += 1
        try:
            result = original(block, *args)
        finally:
            scope.thread.depth -= 1
        if getattr(block, "_active", False) and backend.tracing is None:
            scope.guard(_PART, self._add_replay, block, args)
        scope.guard(_PART, scope.cross, backend, block, True, result, describe)
        return result

    def _add_replay(self, block: Any, args: tuple[Any, ...]) -> None:
        graph, observer = self._graphs.get(block), self._scope.observer
        if graph is not None and graph.is_repeatable:
            for log in self._scope.thread.logs:
                log.crossings += graph.crossings(block, tensors_in(self._backend, args), self._backend.read)
        elif graph is not None and observer.receivers.parts.ever_due(ACTIVATIONS):
            observer.recorder.gap(
                f"Activations inside {type(block).__name__}",
                "It is hybridized and draws random numbers, so running it again would change training.",
            )

    def _call_loss(self, original: Function, loss: Any, args: tuple[Any, ...]) -> Any:
        thread = self._scope.thread
        outer, thread.logs, thread.depth = thread.logs, [], thread.depth + 1
        try:
            result = original(loss, *args)
        finally:
            thread.logs, thread.depth = outer, thread.depth - 1
        if isinstance(result, mx.nd.NDArray) and (outer or not thread.depth):
            self._scope.guard("loss functions", self._heard, loss, args, result)
        return result

    def _heard(self, loss: Any, args: tuple[Any, ...], result: Any) -> None:
        scope, values = self._scope, dict(zip((Kind.LOSS, Kind.PREDICTION, Kind.LABEL), (result, *args), strict=False))
        term = scope.term(self._backend, type(loss).__name__, values, _expects(loss))
        if term is None or scope.thread.logs:
            return
        if mx.autograd.is_recording():
            self._recorded.terms = [*self._recorded.terms[:_MOST_TERMS], term]
        elif scope.thread.inferred:
            scope.observer.evaluated(term.stem, float(self._backend.mean(result)))


def _expects(loss: Any) -> str:
    if isinstance(loss, mx.gluon.loss.SoftmaxCrossEntropyLoss):
        return "log-probabilities" if loss._from_logits else "logits"
    if isinstance(loss, mx.gluon.loss.SigmoidBinaryCrossEntropyLoss):
        return "probabilities" if loss._from_sigmoid else "logits"
    return ""
