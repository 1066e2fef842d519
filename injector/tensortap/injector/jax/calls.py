"""Sees each call of a jitted function that trains or evaluates, and each gradient that is taken outside one."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import jax
import numpy as np

from tensortap.injector.graph.models import ByIdentity
from tensortap.injector.jax import marks, private
from tensortap.injector.jax.marks import Differentiated
from tensortap.injector.jax.private import Function, JittedCall
from tensortap.injector.jax.profiling import JaxProfiling
from tensortap.injector.jax.program import Program
from tensortap.injector.jax.steps import Steps
from tensortap.injector.profiling.profiler import Profiler
from tensortap.injector.session import Session
from tensortap.injector.signal_handlers import reraise_if_from_handler

Result = TypeVar("Result")
#: A function that returns a loss is no longer watched after this many calls in a process that trains nothing.
_MOST_IDLE_CALLS = 2000
_NO_GRADIENTS = (
    "No call of jax.grad or jax.value_and_grad was seen. A jitted step that had been called before recording began "
    "is not seen: define it again."
)
_NEVER_RAN = (
    "The script's gradients were traced, but no jitted function that trains with them was called. A step that is "
    "compiled ahead of time, with lower() and compile(), is not seen."
)
#: By jaxpr, for as long as JAX keeps that. False for a function that is not watched.
_programs: ByIdentity[Program | bool] = ByIdentity()


class Calls:
    def __init__(self, session: Session, undo: ExitStack) -> None:
        self._session = session
        self._profiler = Profiler.of(session, undo)
        self._profiling = JaxProfiling()
        self._steps = Steps(session, self._guard)
        self._lock = threading.RLock()
        self._is_working = self._has_failed = self._has_new_marks = False
        private.patch_gradients(undo, marks.marking)
        private.patch_jitted_calls(undo, self._watching)
        marks.listeners.append(self._hear)
        undo.callback(marks.listeners.remove, self._hear)
        session.before_flush.append(self._settle)
        undo.callback(session.before_flush.remove, self._settle)

    def _watching(self, original: Function) -> Function:
        def run_jitted(*arguments: Any) -> Any:
            watched = self._guard(self._watched, original, arguments) if private.is_top_level() else None
            if watched is None:
                return original(*arguments)
            call, program = watched
            program.calls += 1
            if any(call.donated):
                begun = self._guard(self._steps.begin, program, call, None)
                result, outputs = call.run(program.calls == 1)
            else:  # our work can wait until the device is busy
                result, outputs = call.run(program.calls == 1)
                begun = self._guard(self._steps.begin, program, call, outputs)
            if begun is not None:
                self._guard(begun, outputs)
            return result

        return run_jitted

    def _watched(self, original: Function, arguments: tuple[Any, ...]) -> tuple[JittedCall, Program] | None:
        call = JittedCall(original, arguments)
        program = _programs.get(call.jaxpr)
        if program is None:
            program = _programs.put(call.jaxpr, self._read(call))
        if not isinstance(program, Program):
            return None
        if program.why_hidden:
            name = call.jaxpr.jaxpr.debug_info.func_name
            self._steps.leave_out(f"The steps of {name}", program.why_hidden)
            return None
        if not (program.passes or self._steps.training or program.calls < _MOST_IDLE_CALLS):
            return None
        if program.passes:
            self._profiler.framework = self._profiling
        return call, program

    def _read(self, call: JittedCall) -> Program | bool:
        """Each function of `jax.numpy` is jitted too, and is passed over quickly."""
        is_library = str(getattr(call.function, "__module__", "")).startswith(("jax.", "optax."))
        if (is_library and not self._has_new_marks) or marks.is_under_keras():
            return False
        self._has_new_marks = self._has_new_marks and is_library
        self._profiling.count(call)
        program = Program(call.jaxpr)
        if program.evaluation and self._session.is_temporary:
            self._session.idle_reason = self._session.idle_reason or _NO_GRADIENTS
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
            self._session.idle_reason = self._session.idle_reason or _NEVER_RAN

    def _settle(self, is_closing: bool) -> None:
        if (training := self._steps.training) and not is_closing:
            self._guard(training.finish, False)

    def _guard(self, work: Callable[..., Result], *args: Any) -> Result | None:
        """The failure boundary. The jitted functions that our own work calls are not watched."""
        with self._lock:
            if self._is_working or self._has_failed:
                return None
            self._is_working = True
            try:
                with _own_settings():
                    return work(*args)
            except Exception as error:
                reraise_if_from_handler(error)
                self._has_failed = True
                self._session.recorder().fail("the steps of JAX", error)
                return None
            finally:
                self._is_working = False


@contextmanager
def _own_settings() -> Iterator[None]:
    """Turns off the checks that a script may have turned on for its own code."""
    with np.errstate(all="ignore"), jax.debug_nans(False), jax.debug_infs(False), jax.transfer_guard("allow"):
        yield
