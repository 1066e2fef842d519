"""The patches on a trainer or a tracker. They take notes after the original has run, and change no argument."""

from __future__ import annotations

import functools
import importlib
import numbers
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np

from tensortap.core.harmless import words_of
from tensortap.injector.console import say
from tensortap.injector.patches import patch
from tensortap.injector.recording.metric_log import Fields
from tensortap.injector.session import Session
from tensortap.injector.signal_handlers import reraise_if_from_handler

Function = Callable[..., Any]

_TORCH_ADAPTER = "tensortap.injector.torch"
_LONGEST_NAME = 250
_DEEPEST = 4
#: What trainers add to the logs that they pass on.
_COUNTER = re.compile(r"(^|_)(global_step|epoch|batch_step)$")


class _Forwarding(threading.local):
    """The logs that a trainer is passing to its trackers on this thread."""

    logs: Mapping[str, Any] | None = None


_forwarding = _Forwarding()


class Tap:
    """The patches on one library, and their failure boundary. Closing `undo` removes them."""

    def __init__(self, session: Session, library: str) -> None:
        self.undo = ExitStack()
        self._session = session
        self._library = library
        self._is_on = True
        self.undo.callback(self._turn_off)

    def after(self, owner: Any, name: str, note: Function) -> None:
        """Calls `note` with the arguments of a method, whenever that has returned."""
        patch(self.undo, owner, name, functools.partial(self._wrap, note, None))

    def forwarding(self, owner: Any, name: str, logs_of: Function, note: Function | None = None) -> None:
        """The same for a method that passes logs on to trackers. `logs_of` picks them from its arguments."""
        patch(self.undo, owner, name, functools.partial(self._wrap, note, logs_of))

    def log(self, values: Mapping[Any, Any] | None, step: object = None, is_trainers: bool = False) -> None:
        """Records the single numbers among these values, unless a trainer has recorded them and is passing them on."""
        script_step = int(step) if isinstance(step, numbers.Integral) else None
        for name, value in _flattened(values or {}):
            if (fields := self._fields_of(value)) is not None and (is_trainers or not _is_forwarded(name, fields)):
                self._session.metrics.add(name[:_LONGEST_NAME], fields, self._library, script_step)

    def settings(self, section: str, values: Mapping[str, Any]) -> None:
        self._session.setup.add(section, values)

    def read_at_first_step(self, read: Callable[[], None]) -> None:
        source = functools.partial(self._guard, read, (), {})
        self._session.setup.sources.append(source)
        self.undo.callback(self._session.setup.sources.remove, source)

    def _turn_off(self) -> None:
        self._is_on = False

    def _wrap(self, note: Function | None, logs_of: Function | None, original: Function) -> Function:
        adapter = importlib.import_module(f"{_TORCH_ADAPTER}.context") if _TORCH_ADAPTER in sys.modules else None
        is_compiling = sys.modules["torch"].compiler.is_dynamo_compiling if adapter else bool

        def run(work: Function, args: Any, kwargs: Any) -> Any:
            if adapter is None:
                return self._guard(work, args, kwargs)
            return adapter.outside_dynamo(adapter.run_unobserved, self._guard, work, args, kwargs)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return original(*args, **kwargs)
            outer = _forwarding.logs
            try:
                if logs_of is not None:
                    _forwarding.logs = run(logs_of, args, kwargs)
                result = original(*args, **kwargs)
            finally:
                _forwarding.logs = outer
            if note is not None:
                run(note, args, kwargs)
            return result

        for function in (run, wrapper) if adapter else ():
            adapter.private.never_compiled(function)  # type: ignore[union-attr]
        return wrapper

    def _guard(self, work: Function, args: Any, kwargs: Any) -> Any:
        if not self._is_on:
            return None
        try:
            return work(*args, **kwargs)
        except Exception as error:
            reraise_if_from_handler(error)
            self._is_on = False
            reason = f"tensortap failed with {type(error).__name__} in {work.__name__}."
            self._session.gap(f"What is logged to {self._library}, from here on", reason)
            say(f"stopped recording what is logged to {self._library}: {reason} Training goes on.")
            return None

    def _fields_of(self, value: Any) -> Fields | None:
        """A single real number. One on a device stays there for now. None for anything else, such as an image."""
        if isinstance(value, numbers.Real):
            return None if isinstance(value, int) and value.bit_length() > 1000 else (float(value),)
        if _TORCH_ADAPTER in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
            return self._fields_of_tensor(value)
        is_array = type(value).__module__.partition(".")[0] in ("numpy", "tensorflow", "jax", "jaxlib")
        if is_array and hasattr(value, "__array__") and all(size == 1 for size in value.shape):
            array = np.asarray(value)
            return (float(array.item()),) if array.dtype.kind in "biuf" or "float" in array.dtype.name else None
        return None

    def _fields_of_tensor(self, tensor: Any) -> Fields | None:
        from tensortap.injector.torch.tensors.local_tensors import local_values
        from tensortap.injector.torch.tensors.ops import TorchOps

        if tensor.numel() != 1 or tensor.is_complex() or tensor.is_meta:
            return None
        metrics = self._session.metrics
        if not isinstance(metrics.ops, TorchOps):
            metrics.ops = TorchOps()
        fields = metrics.ops.numbers(local_values(tensor).detach())
        return (float(fields[0]),) if isinstance(fields, list) else fields


def _flattened(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in list(values.items()):
        if not isinstance(value, Mapping):
            yield f"{prefix}{key}", value
        elif prefix.count(".") < _DEEPEST:
            yield from _flattened(value, f"{prefix}{key}.")


def _is_forwarded(name: str, fields: Fields) -> bool:
    """Whether a value is a trainer's. It may rename them: Hugging Face's `eval_loss` becomes `eval/loss`."""
    if (logs := _forwarding.logs) is None:
        return False
    words = words_of(name)
    for key, value in logs.items():
        is_equal = not (isinstance(value, float) and isinstance(fields, tuple)) or repr(float(value)) == repr(fields[0])
        if is_equal and (key == name or f"_{words}".endswith(f"_{words_of(str(key))}")):
            return True
    return bool(_COUNTER.search(words))
