"""A jaxpr as one list of operations on numbered values, of which any part can be compiled and run by itself."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Literal, jaxprs_in_params

from tensortap.core.sampling import nominal_seconds
from tensortap.core.stacks import Frame
from tensortap.injector.jax import marks, private
from tensortap.injector.jax.marks import Differentiated

#: The operations that only call a jaxpr, with the parameter that holds it.
_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
_COPIES = frozenset({"convert_element_type", "copy", "copy_p", "sharding_constraint", "reshard", "stop_gradient"})
PRODUCTS = frozenset({"dot_general", "conv_general_dilated"})
_SECONDS_PER_MULTIPLICATION = 5e-11


class Operation(NamedTuple):
    """An equation. `site` is that equation, or the script's call of the library function that it is a part of."""

    name: str
    inputs: Sequence[int]
    outputs: Sequence[int]
    equation: Any
    site: Any

    def frames(self) -> list[Frame]:
        """The stack at which it was traced, innermost first."""
        traceback = self.site.source_info.traceback
        frames = traceback.frames if traceback else ()
        return [Frame(frame.file_name, frame.line_num, frame.function_name) for frame in frames]


class Dataflow:
    """The operations of a jaxpr, with those of the functions that it calls. Loops and branches stay single operations.

    Attributes:
        types: The shape and dtype of each value. The first values are the inputs.
        differentiated: The marks, with values in place of variables. One that is of another jaxpr is None.
        enclosing: The names of the operations that have marks inside them.
    """

    def __init__(self, closed: Any) -> None:
        self.types: list[Any] = []
        self.operations: list[Operation] = []
        self.constants: dict[int, Any] = {}
        self.makers: dict[int, Operation] = {}
        self.differentiated: list[Differentiated] = []
        self.enclosing: list[str] = []
        self._values: dict[int, int] = {}
        self.inputs = [self._new(variable.aval) for variable in closed.jaxpr.invars]
        self.outputs = self._add(closed, self.inputs, None)

    def value_of(self, variable: Any) -> int | None:
        if isinstance(variable, Literal):
            return self._constant(variable.aval, variable.val)
        return self._values.get(id(variable))

    def is_input(self, value: int | None) -> bool:
        return value is not None and value < len(self.inputs)

    def is_float(self, value: int) -> bool:
        dtype = getattr(self.types[value], "dtype", None)
        return dtype is not None and bool(jnp.issubdtype(dtype, jnp.floating))

    def shape(self, value: int) -> tuple[int, ...]:
        return tuple(getattr(self.types[value], "shape", ()))

    def size(self, value: int) -> int:
        return math.prod(self.shape(value))

    def origin(self, value: int) -> int:
        """The value that this one is a copy or a cast of. The sum of a scalar is that scalar."""
        while (maker := self.makers.get(value)) and self.is_float(value) and maker.inputs:
            source = maker.inputs[0]
            is_copy = maker.name in _COPIES or (maker.name in ("reduce_sum", "reshape") and self.size(source) == 1)
            if not (is_copy and self.is_float(source)):
                break
            value = source
        return value

    def sources(self, values: Iterable[int], follows: Callable[[int], bool] = lambda _: True) -> set[int]:
        """These values and all that they are computed from, as far as `follows` allows."""
        found = set(values)
        for operation in reversed(self.operations):
            if not found.isdisjoint(operation.outputs):
                found.update(filter(follows, operation.inputs))
        return found

    def _new(self, aval: Any) -> int:
        self.types.append(aval)
        return len(self.types) - 1

    def _constant(self, aval: Any, constant: Any) -> int:
        value = self._new(aval)
        self.constants[value] = constant
        return value

    def _add(self, closed: Any, inputs: Sequence[int], site: Any) -> list[int]:
        jaxpr = closed.jaxpr
        constants = [self._constant(one.aval, x) for one, x in zip(jaxpr.constvars, closed.consts, strict=True)]
        self._values.update(zip(map(id, [*jaxpr.constvars, *jaxpr.invars]), [*constants, *inputs], strict=True))
        for equation in jaxpr.eqns:
            self._values.update(zip(map(id, equation.outvars), self._add_equation(equation, site), strict=True))
        for mark in _marks_in(jaxpr):
            parameters = list(map(self.value_of, mark.parameters))
            gradients = list(map(self.value_of, mark.gradients))
            self.differentiated.append(Differentiated(mark.keys, parameters, self.value_of(mark.loss), gradients))
        return self._known(jaxpr.outvars)

    def _add_equation(self, equation: Any, site: Any) -> list[int]:
        name = equation.primitive.name
        inputs = self._known(equation.invars)
        if name in _CALLS:
            called = equation.params[_CALLS[name]]
            is_own = Frame(called.jaxpr.debug_info.func_filename or "", 0, "").origin == "script"
            return self._add(called, inputs, None if is_own else site or equation)
        outputs = [self._new(variable.aval) for variable in equation.outvars]
        operation = Operation(name, inputs, outputs, equation, site or equation)
        self.operations.append(operation)
        self.makers.update(dict.fromkeys(outputs, operation))
        if any(_marks_in(jaxpr) for jaxpr in _nested(equation)):
            self.enclosing.append(name)
        return outputs

    def _known(self, variables: Sequence[Any]) -> list[int]:
        return [self._constant(x.aval, x.val) if isinstance(x, Literal) else self._values[id(x)] for x in variables]


class Replay:
    """Computes some values of a dataflow from its inputs, with an executable of its own that donates nothing.

    Attributes:
        inputs: The inputs that it needs.
        is_pure: False if it would call the script's Python or have another effect, so that it must not be run.
        seconds: Roughly what it takes on a CPU, from its size and not from a clock.
    """

    def __init__(self, flow: Dataflow, values: Sequence[int], of_each: Callable[[Any], Any] = lambda x: x) -> None:
        needed = flow.sources(values)
        operations = [one for one in flow.operations if not needed.isdisjoint(one.outputs)]
        constants = {value: constant for value, constant in flow.constants.items() if value in needed}
        self.inputs = inputs = [value for value in flow.inputs if value in needed]
        self.is_pure = not any(_has_effects(one.equation) for one in operations)
        self.seconds = sum(_seconds(flow, one) for one in operations)

        def replay(*arrays: Any) -> list[Any]:
            known = constants | dict(zip(inputs, arrays, strict=True))
            for one in operations:
                outputs = private.apply(one.equation, [known[value] for value in one.inputs])
                known.update(zip(one.outputs, outputs, strict=True))
            return [of_each(known[value]) for value in values]

        self._replay = jax.jit(replay)

    def __call__(self, inputs: Any) -> list[Any]:
        """`inputs` gives the array of each input by its number."""
        return list(self._replay(*(inputs[value] for value in self.inputs)))


def size_of(flow: Dataflow, values: Collection[int]) -> int:
    return sum(map(flow.size, values))


def _marks_in(jaxpr: Any) -> list[Differentiated]:
    made = (id(variable) for equation in jaxpr.eqns for variable in equation.outvars)
    return [marks.traced[key] for key in made if key in marks.traced]


def _nested(equation: Any) -> Iterator[Any]:
    for jaxpr in jaxprs_in_params(equation.params):
        yield jaxpr
        for inner in jaxpr.eqns:
            yield from _nested(inner)


def _has_effects(equation: Any) -> bool:
    """`jax.pure_callback` runs Python without declaring an effect."""
    equations = [equation, *(one for jaxpr in _nested(equation) for one in jaxpr.eqns)]
    return bool(equation.effects) or any("callback" in one.primitive.name for one in equations)


def _seconds(flow: Dataflow, operation: Operation) -> float:
    if operation.name in PRODUCTS:
        multiplications = math.sqrt(math.prod(map(flow.size, [*operation.inputs, *operation.outputs])))
        return multiplications * _SECONDS_PER_MULTIPLICATION
    if any(one.primitive.name in PRODUCTS for jaxpr in _nested(operation.equation) for one in jaxpr.eqns):
        return math.inf
    return nominal_seconds(0, size_of(flow, operation.outputs))
