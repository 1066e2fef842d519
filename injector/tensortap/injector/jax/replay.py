"""Compiles and runs a part of a step's jaxpr by itself. None of the script's Python runs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from tensortap.core.sampling import nominal_seconds
from tensortap.injector.jax import private
from tensortap.injector.jax.dataflow import SCAN_INPUT, SCAN_OUTPUT, SCAN_ROW, Dataflow, Operation, nested_jaxprs

_PRODUCTS = frozenset({"dot_general", "conv_general_dilated"})
_SECONDS_PER_MULTIPLICATION = 5e-11


class Replay:
    """Computes some values of a dataflow from its inputs, with an executable of its own that donates nothing.

    A value in the body of a scan is that of the first iteration.

    Attributes:
        inputs: The inputs that it needs.
        obstacle: Why it must not be run, if it must not.
        seconds: Roughly what it takes on a CPU, from its size and not from a clock.
    """

    def __init__(self, flow: Dataflow, values: Sequence[int], of_each: Callable[[Any], Any] = lambda x: x) -> None:
        needed = flow.sources(values)
        operations = [one for one in flow.operations if not needed.isdisjoint(one.outputs)]
        constants = {value: constant for value, constant in flow.constants.items() if value in needed}
        self.inputs = inputs = [value for value in flow.inputs if value in needed]
        self.obstacle = next(filter(None, map(_obstacle, operations)), "")
        self.seconds = sum(_seconds(one.equation) for one in operations if one.equation is not None)

        def replay(*arrays: Any) -> list[Any]:
            known = constants | dict(zip(inputs, arrays, strict=True))
            for one in operations:
                known.update(zip(one.outputs, _apply(one, [known[value] for value in one.inputs]), strict=True))
            return [of_each(known[value]) for value in values]

        self._replay = jax.jit(replay)

    def __call__(self, inputs: Any) -> list[Any]:
        """`inputs` gives the array of each input by its number."""
        return list(self._replay(*(inputs[value] for value in self.inputs)))


def _apply(operation: Operation, inputs: Sequence[Any]) -> Sequence[Any]:
    if operation.name == SCAN_ROW:
        return [inputs[0][0]]
    return inputs if operation.name == SCAN_INPUT else private.apply(operation.equation, inputs)


def _obstacle(operation: Operation) -> str:
    if operation.name in (SCAN_INPUT, SCAN_ROW):
        return ""
    if operation.name == SCAN_OUTPUT:
        return "They depend on the result of a jax.lax.scan that takes gradients itself."
    if operation.equation is None:
        return "They are computed inside jax.pmap or jax.shard_map."
    equations = [operation.equation, *(one for jaxpr in nested_jaxprs(operation.equation) for one in jaxpr.eqns)]
    # `jax.pure_callback` runs Python without declaring an effect.
    if operation.equation.effects or any("callback" in one.primitive.name for one in equations):
        return "The step calls back into Python or has other effects, which computing them again would repeat."
    return ""


def _seconds(equation: Any) -> float:
    name = equation.primitive.name
    if name in _PRODUCTS:
        return math.sqrt(math.prod(map(_size, [*equation.invars, *equation.outvars]))) * _SECONDS_PER_MULTIPLICATION
    if name == "while" and any(one.primitive.name in _PRODUCTS for x in nested_jaxprs(equation) for one in x.eqns):
        return math.inf
    inside = sum(_seconds(one) for jaxpr in jaxprs_in_params(equation.params) for one in jaxpr.eqns)
    repeats: int = equation.params["length"] if name == "scan" else 1
    return inside * repeats + nominal_seconds(0, sum(map(_size, equation.outvars)))


def _size(variable: Any) -> int:
    return math.prod(getattr(variable.aval, "shape", ()))
