"""Getting transfers out of a function that XLA compiles, where there can be no callback.

Such a function returns a few tensors beside its own result, and its caller takes them off and sends the transfers.
A function that makes no transfer is left exactly as it is. The other patches of tracing are installed from here too.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction
from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function
from tensorflow.python.framework import func_graph
from tensorflow.python.ops.control_flow_util import GraphOrParentsInXlaContext

from tensortap.injector.console import say
from tensortap.injector.graph.extra_outputs import TERMS_LEFT_OUT, ExtraOutputs
from tensortap.injector.graph.passes import GRADIENT_NORMS
from tensortap.injector.graph.transfers import Transfer
from tensortap.injector.patches import patch
from tensortap.injector.session import running
from tensortap.injector.signal_handlers import reraise_if_from_handler
from tensortap.injector.tensorflow import exports, graphs, sums
from tensortap.injector.tensorflow.graphs import Sender
from tensortap.injector.tensorflow.operations import SCOPE
from tensortap.injector.tensorflow.replay import Known, ReplayPlan

_PART = "compiled steps"
#: The attribute of a graph that holds its plan, and what sends its transfers.
_PLAN = "_tensortap_plan"


@dataclass
class _Trace:
    graph: Any
    is_compiled: bool
    extra: ExtraOutputs = field(default_factory=ExtraOutputs)
    sender: Sender | None = None


class _Traces(threading.local):
    def __init__(self) -> None:
        self.open: list[_Trace] = []

    @property
    def compiled(self) -> bool:
        return any(trace.is_compiled for trace in self.open)


_traces = _Traces()


class _Inlined:
    """The plan of a function within one that is compiled. It returns everything, and XLA drops what is unused."""

    def __init__(self, extra: ExtraOutputs) -> None:
        self._extra = extra
        self.returned = [extra.numbers, [tensors for _, tensors in extra.parts]]

    def before(self, arguments: Sequence[Any]) -> Known:
        return {}

    def transfers(self, known: Known, returned: Sequence[Any]) -> list[Transfer]:
        numbers, parts = returned
        return self._extra.transfers(numbers, [part.copy for part in parts], {GRADIENT_NORMS: tf.zeros([0])})


def is_compiling() -> bool:
    return bool(GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph()))


def add_to_outputs(transfer: Transfer, sender: Sender) -> bool:
    """Adds a transfer to those of the function being traced. False if it comes from a loop or a branch of it."""
    if not _traces.open or (trace := _traces.open[-1]).graph is not tf.compat.v1.get_default_graph():
        return False
    trace.extra.add(transfer)
    trace.sender = sender
    return True


class _Patches:
    """The patches of tracing, which adapters and hooks share.

    They stay for as long as a graph has our operations, which calls and exports of it must take off.
    """

    def __init__(self) -> None:
        self.users = 0
        self.undo = ExitStack()

    def acquire(self) -> None:
        self.users += 1
        if self.users == 1:
            patch(self.undo, func_graph, "func_graph_from_py_func", sums.at_end_of_trace)
            patch(self.undo, Function, "get_concrete_function", _giving_copies)
            patch(self.undo, Function, "_generate_tracing_options", _making_plans)
            patch(self.undo, ConcreteFunction, "_call_flat", _following_plans)

    def release(self) -> None:
        self.users -= 1
        if not self.users:
            self.undo.close()


_patches = _Patches()


def install(undo: ExitStack | None = None) -> None:
    """Patches tracing until `undo` is closed, or for good."""
    _patches.acquire()
    if undo is not None:
        undo.callback(_patches.release)


def _giving_copies(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def get_concrete_function(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        function = original(self, *args, **kwargs)
        if not hasattr(function, exports.COPY):
            setattr(function, exports.COPY, _copy_of(function))
        return getattr(function, exports.COPY) or function

    return get_concrete_function


def _copy_of(function: Any) -> Any:
    """The function without our operations. None if it has none, or cannot be copied."""
    is_planned = hasattr(function.graph, _PLAN)
    try:
        if is_planned or exports.has_our_operations(function):
            return exports.copy_for_export(function, is_planned)
    except Exception as error:
        reraise_if_from_handler(error)
        say(f"cannot take the callbacks out of {function.graph.name}: {error!r}. Export it with TENSORTAP_DISABLE=1.")
    return None


def _making_plans(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def generate(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        options = original(self, *args, **kwargs)
        options.python_function = _planned(options.python_function, bool(self._jit_compile))
        return options

    return generate


def _planned(function: Callable[..., Any], is_compiled: bool) -> Any:
    def traced(*args: Any, **kwargs: Any) -> Any:
        _traces.open.append(trace := _Trace(tf.compat.v1.get_default_graph(), is_compiled))
        try:
            result = function(*args, **kwargs)
        finally:
            _traces.open.pop()
        if (trace.sender is not None or graphs.has_transfers(trace.graph)) and not _is_dropped_at_end(function):
            _patches.acquire()
            weakref.finalize(trace.graph, _patches.release).atexit = False
        if trace.sender is None or (plan := trace.sender.guard(_PART, _plan, trace, trace.sender, result)) is None:
            return result
        setattr(trace.graph, _PLAN, (plan, trace.sender))
        return result, plan.returned

    return tf.__internal__.decorator.make_decorator(function, traced)


def _is_dropped_at_end(function: Callable[..., Any]) -> bool:
    """Whether it is one of Keras's step functions, which `record()` takes off the model. TensorFlow keeps its graph."""
    session = running()
    is_keras = str(getattr(function, "__module__", "")).partition(".")[0] in ("keras", "tf_keras")
    return is_keras and session is not None and session.is_temporary


def _plan(trace: _Trace, sender: Sender, result: Any) -> ReplayPlan | _Inlined:
    if _traces.compiled:
        return _Inlined(trace.extra)
    plan = ReplayPlan(trace.graph, trace.extra, result)
    if plan.terms_left_out:
        sender.gap(*TERMS_LEFT_OUT)
    if plan.left_out:
        sender.gap(
            f"The {' and '.join(sorted(plan.left_out))} of a step that XLA compiles",
            "It draws random numbers inside a loop, a branch or a function, so it cannot be replayed, and taking "
            "them from the step itself would change its rounding. Keras 3's seed generators can be replayed.",
        )
    return plan


def _following_plans(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def _call_flat(self: Any, /, tensor_inputs: Any, captured_inputs: Any) -> Any:
        if hasattr(self, exports.ORIGINAL) and graphs.is_watchable():
            self = getattr(self, exports.ORIGINAL)
        if not hasattr(self.graph, _PLAN):
            return original(self, tensor_inputs, captured_inputs)
        plan, sender = getattr(self.graph, _PLAN)
        # A replay needs variables of its own, which XLA cannot make.
        if _traces.compiled and isinstance(plan, ReplayPlan):
            reason = "It was first called by itself, and then from another function that XLA compiles."
            sender.guard(_PART, sender.gap, "Some steps that XLA compiles", reason)
            return original(self, tensor_inputs, captured_inputs)[0]

        def send_all() -> None:
            for one in plan.transfers(known, returned):
                sender.send(one)

        with _as_the_caller():
            known = sender.guard(_PART, plan.before, [*tensor_inputs, *captured_inputs])
        result, returned = original(self, tensor_inputs, captured_inputs)
        with _as_the_caller():
            sender.guard(_PART, send_all)
        return result

    return _call_flat


@contextmanager
def _as_the_caller() -> Iterator[None]:
    """While a function that is to be compiled is called, TensorFlow marks the caller's graph as compiled too."""
    graph = tf.compat.v1.get_default_graph()
    marked = graph._get_control_flow_context()
    if marked is not None and marked.IsXLAContext() and not _traces.compiled:
        graph._set_control_flow_context(marked.outer_context)
    try:
        with record.stop_recording(), tf.name_scope(SCOPE):
            yield
    finally:
        graph._set_control_flow_context(marked)
