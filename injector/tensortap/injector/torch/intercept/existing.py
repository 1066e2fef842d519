"""Hears the optimizers that were made before the adapter was attached, as in a notebook."""

from __future__ import annotations

import functools
import gc
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from torch import nn
from torch.optim import Optimizer, lr_scheduler

from tensortap.injector.torch.model.discovery import parameter_ids
from tensortap.injector.torch.model.optimizers import held_by
from tensortap.injector.torch.script.notes import ScriptNotes

Function = Callable[..., Any]


class ExistingOptimizers:
    """Wraps their `step`, and hands each to the tracker once its model runs. A notebook also holds discarded ones.

    Attributes:
        are_waiting: Whether there may be any left to hand over.
    """

    def __init__(self, wrap: Callable[[Function], Function], notes: ScriptNotes) -> None:
        self._wrap = wrap
        self._notes = notes
        self._undo = ExitStack()
        self.are_waiting = False
        self._optimizers: list[weakref.ref[Optimizer]] | None = None
        self._schedulers: list[weakref.ref[Any]] = []
        self._asked: set[int] = set()

    def attach(self, undo: ExitStack) -> None:
        """PyTorch wraps the `step` of a class once, at its first instance, so our patch of that misses these."""
        for kind in set(_with_subclasses(Optimizer)):
            if getattr(vars(kind).get("step"), "hooked", False):
                kind.step = self._wrap(kind.step)
                self.are_waiting = True
        undo.callback(self._unwrap_classes)
        undo.enter_context(self._undo)
        for clip in (nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_):
            original = vars(clip)["__wrapped__"]
            _rebind(original, clip)
            undo.callback(_rebind, clip, original)

    def hand_over(self, module: nn.Module | None, created: list[weakref.ref[Optimizer]]) -> None:
        """Adds to `created` the optimizers of a module that is about to run."""
        if self._optimizers is None:
            self._optimizers = self._find(created)
        if module is not None and id(module) not in self._asked:
            self._asked.add(id(module))
            ids = parameter_ids(module)
            for reference in list(self._optimizers):
                if (optimizer := reference()) is not None and not ids.isdisjoint(map(id, held_by(optimizer))):
                    self._optimizers.remove(reference)
                    created.append(reference)
                    self._add_scheduler(optimizer)
        self.are_waiting = bool(self._optimizers)

    def _find(self, created: list[weakref.ref[Optimizer]]) -> list[weakref.ref[Optimizer]]:
        optimizers = set(_with_subclasses(Optimizer))
        schedulers = {*_with_subclasses(lr_scheduler.LRScheduler), lr_scheduler.ReduceLROnPlateau}
        kinds = set(map(id, optimizers | schedulers))
        new = {id(reference()) for reference in (*created, *(one for one, _ in self._notes.schedulers))}
        found = [one for one in gc.get_objects() if id(type(one)) in kinds and id(one) not in new]
        self._schedulers = [weakref.ref(one) for one in found if type(one) in schedulers]
        old = [one for one in found if type(one) in optimizers and "param_groups" in vars(one)]
        for optimizer in old:
            if "step" in vars(optimizer):
                self._wrap_instance(optimizer)
        return list(map(weakref.ref, old))

    def _wrap_instance(self, optimizer: Optimizer) -> None:
        """A scheduler gives its optimizer a `step` of its own, which calls the class's as it was then."""
        own = vars(optimizer)["step"]
        reference = weakref.ref(optimizer)
        heard = self._wrap(lambda _, /, *args, **kwargs: own(*args, **kwargs))

        @functools.wraps(own)
        def step(*args: Any, **kwargs: Any) -> Any:
            return heard(reference(), *args, **kwargs)

        def restore() -> None:
            if (alive := reference()) is not None and vars(alive).get("step") is step:
                vars(alive)["step"] = own

        vars(optimizer)["step"] = step
        self._undo.callback(restore)

    def _add_scheduler(self, optimizer: Optimizer) -> None:
        """Follows an optimizer's only scheduler. Of several, some may be left over from earlier runs of a cell."""
        alive = filter(None, (reference() for reference in (*self._schedulers, *dict(self._notes.schedulers))))
        own = [scheduler for scheduler in alive if vars(scheduler).get("optimizer") is optimizer]
        if len(own) == 1 and (reference := weakref.ref(own[0])) in self._schedulers:
            self._notes.schedulers.append((reference, "an earlier line"))

    def _unwrap_classes(self) -> None:
        """Leaves each class as PyTorch would have, also those whose first instance was made since `attach`."""
        ours = self._wrap(print).__code__
        for kind in _with_subclasses(Optimizer):
            while getattr(step := vars(kind).get("step"), "__code__", None) is ours:
                kind.step = _without(step)


def _rebind(old: Function, new: Function) -> None:
    """Replaces a function that the script or the notebook has imported by name."""
    names = vars(sys.modules["__main__"])
    names.update({name: new for name, value in list(names.items()) if value is old})


def _without(wrapper: Any) -> Function:
    vars(wrapper.__wrapped__).update(hooked=getattr(wrapper, "hooked", False))
    return wrapper.__wrapped__  # type: ignore[no-any-return]


def _with_subclasses(kind: Any) -> Iterator[Any]:
    yield kind
    for subclass in type.__subclasses__(kind):
        yield from _with_subclasses(subclass)
