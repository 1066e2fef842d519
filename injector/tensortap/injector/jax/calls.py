"""Sees each call of a jitted function that trains or evaluates, and each gradient that is taken outside one."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar

import jax
import numpy as np

from tensortap.injector.graph.models import ByIdentity
from tensortap.injector.jax import marks, private
from tensortap.injector.jax.marks import Differentiated
from tensortap.injector.jax.private import Function, JittedCall
from tensortap.injector.jax.profiling import JaxProfiling
from tensortap.injector.jax.program import Program
from tensortap.injector.jax.steps import Outputs, Steps
from tensortap.injector.profiling.profiler import Profiler
from tensortap.injector.session import Session
from tensortap.injector.signal_handlers import reraise_if_from_handler

Result = TypeVar("Result")
#: A function that returns a loss is no longer watched after this many calls in a process that trains nothing.
_MOST_IDLE_CALLS = 2000
_NO_GRADIENTS = (
    "JAX computed, but no call of jax.grad or jax.value_and_grad was seen. Gradients from jax.vjp or jax.jacrev are "
    "not seen. Nor is a function that jax.grad made, or a jitted step that ran, before recording began: define it "
    "again."
)
_TRANSFORMED = (
    "The script's gradients were taken under jax.vmap or another transformation, outside any jitted function. Put "
    "jax.jit around the step."
)
_NEVER_RAN = (
    "The script's gradients were traced, but no jitted function that trains with them was called. A step that is "
    "compiled ahead of time, with lower() and compile(), is not seen."
)
#: What reads a call's outputs, once its arguments have been read.
_Begun = Callable[[Outputs], None] | None
#: By jaxpr, for as long as JAX keeps that. False for a function that is not watched.
_programs: ByIdentity[Program | bool] = ByIdentity()


class Calls:
    def __init__(self, session: Session, undo: ExitStack) -> None:
        self._session = session
        self._profiler = Profiler.of(session, undo)
        self._profiling = JaxProfiling()
        self._steps = Steps(session, self._guard)
        self._lock = threading.RLock()
        self._is_working = self._has_failed = self._has_new_marks = self._has_computed = False
        self._why_idle = ""
        private.patch_gradients(undo, marks.marking)
        private.patch_jitted_calls(undo, self._watching)
        marks.listeners.append(self._hear)
        undo.callback(marks.listeners.remove, self._hear)
        session.before_flush.append(self._settle)
        undo.callback(session.before_flush.remove, self._settle)

    def _watching(self, original: Function) -> Function:
        def run_jitted(*arguments: Any, **options: Any) -> Any:
            watched = self._guard(self._begin, original, arguments, options) if private.is_top_level() else None
            if watched is None:
                return original(*arguments, **options)
            call, program, begun = watched
            ran = call.run(program.calls == 1)
            return self._guard(self._end, program, call, begun, ran) or ran

        return run_jitted

    def _end(self, program: Program, call: JittedCall, begun: _Begun, ran: Any) -> Any:
        result, outputs = call.take_apart(ran)
        if not call.donates:
            begun = self._steps.begin(program, call, outputs)
        if begun is not None:
            begun(outputs)
        return result

    def _begin(
        self, original: Function, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> tuple[JittedCall, Program, _Begun] | None:
        """None for a call that is not watched. If nothing is donated, our work waits until the device is busy."""
        call = JittedCall(original, arguments, options)
        program = _programs.get(call.jaxpr)
        if program is None:
            program = _programs.put(call.jaxpr, self._read(call))
        if not isinstance(program, Program):
            return None
        if program.why_hidden:
            name = "a loop" if _is_of_library(call) else call.jaxpr.jaxpr.debug_info.func_name
            self._steps.leave_out(f"The steps of {name}", program.why_hidden)
            return None
        if not (program.passes or self._steps.training or program.calls < _MOST_IDLE_CALLS):
            return None
        if program.passes:
            self._profiler.framework = self._profiling
        program.calls += 1
        return call, program, self._steps.begin(program, call, None) if call.donates else None

    def _read(self, call: JittedCall) -> Program | bool:
        """Each function of `jax.numpy` is jitted too, and is passed over quickly."""
        if marks.is_under_keras():
            return False
        self._has_computed = True
        is_library = _is_of_library(call)
        if is_library and not self._has_new_marks:
            return False
        self._profiling.count(call)
        program = Program(call.jaxpr)
        if is_library and not program.has_marks:
            return False
        self._has_new_marks = False
        return program if program.passes or program.evaluation or program.why_hidden else False

    def _hear(self, describe: Callable[[], Differentiated]) -> None:
        self._guard(self._add_gradients, describe)

    def _add_gradients(self, describe: Callable[[], Differentiated]) -> None:
        seen = describe()
        if private.is_top_level():
            self._profiler.framework = self._profiling
            self._steps.add_eager(seen)
        elif private.variable_of(seen.loss) is not None:
            marks.remember(seen)
            self._has_new_marks = True
            self._why_idle = _NEVER_RAN
        else:
            self._why_idle = _TRANSFORMED

    def _settle(self, is_closing: bool) -> None:
        if is_closing and (self._has_computed or self._why_idle):
            self._session.idle_reason = self._session.idle_reason or self._why_idle or _NO_GRADIENTS
        if self._steps.training:
            self._guard(self._steps.finish, False)

    def _guard(self, work: Callable[..., Result], *args: Any) -> Result | None:
        """The failure boundary. The jitted functions that our own work calls are not watched."""
        with self._lock:
            if self._is_working or self._has_failed:
                return None
            self._is_working = True
            try:
                with np.errstate(all="ignore"), _without_checks() if private.has_checks_on() else nullcontext():
                    return work(*args)
            except Exception as error:
                reraise_if_from_handler(error)
                self._has_failed = True
                self._why_idle = f"tensortap cannot record the steps of this script under JAX {jax.__version__}."
                self._session.recorder().fail("the steps of JAX", error)
                return None
            finally:
                self._is_working = False


def _is_of_library(call: JittedCall) -> bool:
    module = str(getattr(call.function, "__module__", ""))
    return module.startswith(("jax.", "optax.")) and not module.endswith("pmap")


@contextmanager
def _without_checks() -> Iterator[None]:
    """Turns off the checks that a script may have turned on for its own code."""
    with jax.debug_nans(False), jax.debug_infs(False), jax.no_tracing(False), jax.transfer_guard("allow"):
        yield
