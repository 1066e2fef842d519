"""Getting reports out of a function that XLA compiles, where there can be no callback.

Such a function returns the reports' tensors beside its own result, and its caller takes them off again. A function that
makes no report is left exactly as it is.
"""

from __future__ import annotations

import functools
import itertools
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction
from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function
from tensorflow.python.ops import control_flow_util

from tensortap.injector.host.reports import Packing, Receiver, Report, Tensors
from tensortap.injector.patches import patch

Sender = Callable[[Callable[[], list[Report]]], None]
_RESULT, _NUMBERS = "tensortap result", ""


class _Layout(NamedTuple):
    """The tensors are under (number of the report, name of the part, key)."""

    receivers: list[tuple[Receiver, list[str]]]
    packing: Packing


class _Traces(threading.local):
    def __init__(self) -> None:
        self.open: list[tuple[Any, list[tuple[Receiver, dict[str, Tensors]]]]] = []


_traces = _Traces()
_layouts: dict[str, _Layout] = {}
_numbers = itertools.count()
_senders: list[Sender] = []


def is_compiling() -> bool:
    return bool(control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph()))


def lift(report: Report) -> bool:
    """Adds a report to what the function being traced returns. False if it comes from a loop or a branch of it."""
    if not _traces.open or _traces.open[-1][0] is not tf.compat.v1.get_default_graph():
        return False
    parts = {name: part() for name, part in report.parts.items()}
    _traces.open[-1][1].append((report.receiver, {_NUMBERS: report.numbers, **parts}))
    return True


def install(undo: ExitStack, send: Sender) -> None:
    def tracing_options(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def generate(*args: Any, **kwargs: Any) -> Any:
            options = original(*args, **kwargs)
            options.python_function = _returning_reports(options.python_function)
            return options

        return generate

    def call(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            result = original(self, *args, **kwargs)
            if type(result) is not dict or _RESULT not in result:
                return result
            for send in _senders:
                send(lambda: _reports_in(result))
            return result[_RESULT]

        return __call__

    # These two are never undone: a function that has been traced still returns our tensors in an exit handler.
    for owner in (Function, ConcreteFunction):
        patch(ExitStack(), owner, "__call__", call)
    _senders.append(send)
    undo.callback(_senders.remove, send)
    patch(undo, Function, "_generate_tracing_options", tracing_options)


def _returning_reports(function: Callable[..., Any]) -> Any:
    def traced(*args: Any, **kwargs: Any) -> Any:
        graph = tf.compat.v1.get_default_graph()
        _traces.open.append((graph, []))
        try:
            result = function(*args, **kwargs)
        finally:
            _, reports = _traces.open.pop()
        if not reports:
            return result
        packing, tensors = Packing.of(
            {
                (number, name, key): tensor
                for number, (_, parts) in enumerate(reports)
                for name, part in parts.items()
                for key, tensor in part.items()
            }
        )
        label = f"tensortap {next(_numbers)}"
        _layouts[label] = _Layout([(receiver, list(parts)) for receiver, parts in reports], packing)
        weakref.finalize(graph, _layouts.pop, label).atexit = False
        return {_RESULT: result, label: tensors}

    return tf.__internal__.decorator.make_decorator(function, traced)


def _reports_in(result: dict[str, Any]) -> list[Report]:
    (label,) = result.keys() - {_RESULT}
    receivers, packing = _layouts[label]
    parts: list[dict[str, Tensors]] = [{name: {} for name in names} for _, names in receivers]
    for (number, name, key), tensor in packing.restore(result[label]).items():
        parts[number][name][key] = tensor
    return [
        Report(receiver, own.pop(_NUMBERS), {name: part.copy for name, part in own.items()})
        for (receiver, _), own in zip(receivers, parts, strict=True)
    ]
