"""Routes each `nn.Module.__call__` to the active handler.

`Module.__call__` is wrapped once and for good, rather than given global hooks on the steps that are saved. Dynamo
guards on those hooks, so adding and removing them would recompile, and they do not see keyword arguments on the way
in. Dynamo treats our wrapper as PyTorch's own `__call__`, and TorchScript compiles `forward`, so neither meets it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from threading import get_ident
from typing import Any, Protocol

from torch import nn
from torch.compiler import is_dynamo_compiling

from tensortap.injector.profiling.clock import Clock
from tensortap.injector.torch import private
from tensortap.injector.torch.context import run_unprofiled
from tensortap.injector.torch.private import dynamo_callback, is_profiling, never_compiled

Args = tuple[Any, ...]
Kwargs = Mapping[str, Any]
#: Is given the module and its output.
Leave = Callable[[nn.Module, Any], object]


class Handler(Protocol):
    def enter(self, module: nn.Module, args: Args, kwargs: Kwargs, /) -> Leave | None:
        """Runs before the module. It may set `CallRouter.inner`, which holds until the module returns."""


class _Nobody:
    def enter(self, module: nn.Module, args: Args, kwargs: Kwargs, /) -> None:
        return None


NOBODY: Handler = _Nobody()


class CallRouter:
    """Holds the handlers that `Module.__call__` reports to.

    Attributes:
        outer: The handler of the calls that the script makes itself.
        clock: A phase that a handler begins on it ends with the call.
        on_error: Is told of an exception that leaves one of those calls.
        inner: The handler of the calls that `thread` makes inside one of those, or inside a backward pass.
    """

    __slots__ = ("clock", "inner", "on_error", "outer", "thread")

    def __init__(self, outer: Handler, clock: Clock | None = None) -> None:
        self.clock = clock or Clock()
        self.outer = outer
        self.inner: Handler | None = None
        self.on_error: Callable[[Exception], object] = lambda error: None
        self.thread = 0

    @contextmanager
    def handled_by(self, handler: Handler) -> Iterator[None]:
        inner = self.inner
        self.inner = handler
        try:
            yield
        finally:
            self.inner = inner

    def wrap(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """Handlers return before the module runs, so the stack is as deep as without us."""
        router = self
        clock = self.clock
        callee_of = private.callee_of(original)

        @never_compiled
        @functools.wraps(original)
        def __call__(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or dynamo_callback() is not None:
                return original(self, *args, **kwargs)
            inner = router.inner
            if inner is not None and (inner is NOBODY or router.thread != get_ident()):
                return callee_of(self)(*args, **kwargs)
            is_profiled = is_profiling()
            phase = clock.phase
            try:
                enter = (inner or router.outer).enter
                leave = run_unprofiled(enter, self, args, kwargs) if is_profiled else enter(self, args, kwargs)
                output = callee_of(self)(*args, **kwargs)
            except Exception as error:
                if inner is None:
                    router.on_error(error)
                raise
            finally:
                if router.thread == get_ident():
                    router.inner = inner
                    if clock.phase != phase:
                        clock.switch(phase)
            if leave is not None and is_profiled:
                run_unprofiled(leave, self, output)
            elif leave is not None:
                leave(self, output)
            return output

        return __call__
