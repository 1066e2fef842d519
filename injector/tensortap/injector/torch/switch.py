"""Who, if anyone, hears of the next call of a module."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from torch import nn

from tensortap.injector.torch import context
from tensortap.injector.torch.discovery import is_loss_module
from tensortap.injector.torch.models import Layer

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Handler = Callable[[nn.Module, Args, Kwargs], Any]
Guard = Callable[..., Any]


def _unguarded(part: str, work: Callable[..., Any], *details: Any) -> Any:
    return work(*details)


class Observer(Protocol):
    def enter(self, layer: Layer, args: Args, kwargs: Kwargs, /) -> None: ...

    def leave(self, layer: Layer, output: Any, /) -> None: ...


class Switch:
    """Our `Module.__call__` passes each call to `handler`, or with none straight to `run`, which is PyTorch's own.

    So on a step where nothing is due, a layer inside a model costs one attribute lookup.
    """

    __slots__ = ("handler", "run")

    def __init__(self, run: Callable[..., Any]) -> None:
        self.run = run
        self.handler: Handler | None = None

    def unwatched(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        outer, self.handler = self.handler, None
        try:
            return self.run(module, *args, **kwargs)
        finally:
            self.handler = outer

    def watched(
        self,
        module: nn.Module,
        args: Args,
        kwargs: Kwargs,
        observer: Observer,
        identify: Callable[[nn.Module], Layer | None],
        on_loss: Callable[[nn.Module, Any, Any], None] | None = None,
        guard: Guard = _unguarded,
    ) -> Any:
        """Runs a module, and shows the observer each known layer that runs in it."""
        thread, current = threading.get_ident(), None

        def handle(module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
            nonlocal current
            ordinary = context.is_ordinary()
            if threading.get_ident() != thread or (not ordinary and context.is_tracing()):
                return self.run(module, *args, **kwargs)
            layer = identify(module)
            if on_loss is not None and (is_loss_module(module) if layer is None else layer.is_loss):
                output = self.unwatched(module, args, kwargs)
                on_loss(module, (args, kwargs), output)
                return output
            if layer is None or layer is current:  # a wrapper, such as DDP, and what it wraps are one layer
                return self.run(module, *args, **kwargs)
            tell = guard if ordinary else partial(context.run_unobserved, guard)
            tell("activations", observer.enter, layer, args, kwargs)
            parent, current = current, layer
            try:
                output = self.run(module, *args, **kwargs)
            finally:
                current = parent
            tell("activations", observer.leave, layer, output)
            return output

        outer, self.handler = self.handler, handle
        try:
            return handle(module, args, kwargs)
        finally:
            self.handler = outer
