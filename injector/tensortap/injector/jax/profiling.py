"""What the profiler needs of JAX: the functions that are compiled again, and the memory of arrays."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any

import jax

from tensortap.core.stacks import Frame
from tensortap.injector.jax.private import JittedCall
from tensortap.injector.profiling.framework import Block, Compiled, Framework

_ALIKE = "its arrays are alike, so a static argument differs or the function is made anew each time"


class JaxProfiling(Framework):
    def __init__(self) -> None:
        self._compiled: dict[CodeType, Compiled] = {}
        self._signatures: dict[CodeType, dict[str, str]] = {}

    def count(self, call: JittedCall) -> None:
        """Counts a call for which one of the script's functions has been traced."""
        code = _code_of(call.function)
        if code is None or Frame(code.co_filename, 0, "").origin != "script":
            return
        types = (variable.aval for variable in call.jaxpr.jaxpr.invars)
        signature = {name: _describe(aval) for name, aval in zip(call.names, types, strict=False)}
        for name, value in (*zip(code.co_varnames[: code.co_argcount], call.args, strict=False), *call.kwargs.items()):
            if type(value) in (int, float, bool, str):
                signature.setdefault(name, repr(value))
        earlier = self._signatures.get(code, signature)
        changed = (name for name in signature if signature[name] != earlier.get(name))
        reasons = (f"{name} was {earlier.get(name, 'absent')} and is {signature[name]}" for name in changed)
        times = self._compiled[code].times if code in self._compiled else 0
        self._signatures[code] = signature
        self._compiled[code] = Compiled("jax.jit", code, times + 1, next(reasons, _ALIKE))

    def compiled(self) -> Iterable[Compiled]:
        return list(self._compiled.values())

    def blocks_of(self, value: Any) -> Iterator[Block] | None:
        if not issubclass(type(value), jax.Array):
            return None
        return iter([] if value.is_deleted() else [Block(("array", id(value)), value.nbytes)])


def _code_of(function: Any) -> CodeType | None:
    """The code of the function that the script gave to `jax.jit` or `nnx.jit`."""
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return _code_of(function.func)
    return getattr(function, "__code__", None)


def _describe(aval: Any) -> str:
    return f"{aval.str_short()}{' from a Python number' * getattr(aval, 'weak_type', False)}"
