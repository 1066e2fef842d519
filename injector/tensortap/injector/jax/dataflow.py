"""A jaxpr as one list of operations on numbered values."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import Literal, jaxprs_in_params

from tensortap.core.stacks import Frame
from tensortap.injector.jax import marks
from tensortap.injector.jax.marks import Differentiated

#: The operations that only call a jaxpr, with the parameter that holds it.
_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
#: Operations of ours, which take a value into the body of a `scan` or a `shard_map`, or out of it.
SCAN_INPUT = "scan_input"
SCAN_ROW = "scan_row"
SCAN_OUTPUT = "scan_output"
SHARD_INPUT = "shard_input"
SHARD_OUTPUT = "shard_output"
_COPIES = frozenset(
    {"convert_element_type", "copy", "copy_p", "sharding_constraint", "reshard", "stop_gradient", "pvary"}
    | {SCAN_INPUT, SCAN_OUTPUT, SHARD_INPUT, SHARD_OUTPUT}
)


class Operation(NamedTuple):
    """An equation, or with no `equation` the border of a body.

    `site` is the equation, or the script's call of the library function that it is a part of.
    """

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
    """The operations of a jaxpr, with those of the functions that it calls.

    The body of a `scan` that takes gradients is there once, and so is one device's part of such a `shard_map`. Other
    loops and branches stay single operations.

    Attributes:
        types: The shape and dtype of each value. The first values are the inputs.
        differentiated: The marks, with values in place of variables. One that is of another jaxpr is None.
        repeats: For the loss of each mark, how often the scans around it compute it in one call.
        enclosing: The names of the single operations that have marks inside them.
    """

    def __init__(self, closed: Any) -> None:
        self.types: list[Any] = []
        self.operations: list[Operation] = []
        self.constants: dict[int, Any] = {}
        self.makers: dict[int, Operation] = {}
        self.differentiated: list[Differentiated] = []
        self.repeats: dict[int | None, int] = {}
        self.enclosing: list[str] = []
        self._has_marks = bool(_marks_in(closed.jaxpr)) or any(map(_encloses_marks, closed.jaxpr.eqns))
        self._values: dict[int, int] = {}
        self.inputs = [self._new(variable.aval) for variable in closed.jaxpr.invars]
        self.outputs = self._add(closed, self.inputs, None, 1)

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

    def is_copy(self, operation: Operation) -> bool:
        """Whether its output has the numbers of its input. The sum of a scalar is that scalar."""
        if operation.name in ("squeeze", "broadcast_in_dim"):  # as `pmap` puts around its body
            return self.size(operation.inputs[0]) == self.size(operation.outputs[0])
        if operation.name in ("reduce_sum", "reshape"):
            return self.size(operation.inputs[0]) == 1
        return operation.name in _COPIES

    def origin(self, value: int) -> int:
        """The value that this one is a copy or a cast of."""
        while (maker := self.makers.get(value)) and self.is_float(value) and self.is_copy(maker):
            source = maker.inputs[maker.outputs.index(value)]
            if not self.is_float(source):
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

    def _add(self, closed: Any, inputs: Sequence[int], site: Any, repeats: int) -> list[int]:
        jaxpr = _open(closed)
        consts = getattr(closed, "consts", ())
        constants = [self._constant(one.aval, x) for one, x in zip(jaxpr.constvars, consts, strict=True)]
        self._values.update(zip(map(id, [*jaxpr.constvars, *jaxpr.invars]), [*constants, *inputs], strict=True))
        for equation in jaxpr.eqns:
            outputs = self._add_equation(equation, site, repeats)
            self._values.update(zip(map(id, equation.outvars), outputs, strict=True))
        for mark in _marks_in(jaxpr):
            parameters = list(map(self.value_of, mark.parameters))
            gradients = list(map(self.value_of, mark.gradients))
            loss = self.value_of(mark.loss)
            self.differentiated.append(Differentiated(mark.keys, parameters, loss, gradients))
            self.repeats[loss] = repeats
        return self._known(jaxpr.outvars)

    def _add_equation(self, equation: Any, site: Any, repeats: int) -> list[int]:
        name = equation.primitive.name
        inputs = self._known(equation.invars)
        if name in _CALLS:
            called = equation.params[_CALLS[name]]
            is_own = Frame(called.jaxpr.debug_info.func_filename or "", 0, "").origin == "script"
            return self._add(called, inputs, None if is_own else site or equation, repeats)
        has_marks = _encloses_marks(equation)
        if name == "scan" and has_marks and not equation.params["reverse"]:
            return self._add_body(equation, inputs, repeats * equation.params["length"])
        if name == "shard_map" and (has_marks or not self._has_marks):
            return self._add_body(equation, inputs, repeats)
        if has_marks:
            self.enclosing.append(name)
        return self._add_operation(name, inputs, equation.outvars, equation, site or equation)

    def _add_body(self, equation: Any, inputs: Sequence[int], repeats: int) -> list[int]:
        body = equation.params["jaxpr"]
        is_scan = equation.primitive.name == "scan"
        entered = []
        for value, variable in zip(inputs, _open(body).invars, strict=True):
            is_row = len(getattr(variable.aval, "shape", ())) < len(self.shape(value))
            name = SHARD_INPUT if not is_scan else SCAN_ROW if is_row else SCAN_INPUT
            entered += self._add_operation(name, [value], [variable], None, equation)
        outputs = []
        for value, variable in zip(self._add(body, entered, None, repeats), equation.outvars, strict=True):
            outputs += self._add_operation(
                SCAN_OUTPUT if is_scan else SHARD_OUTPUT, [value], [variable], None, equation
            )
        return outputs

    def _add_operation(
        self, name: str, inputs: Sequence[int], variables: Sequence[Any], equation: Any, site: Any
    ) -> list[int]:
        outputs = [self._new(variable.aval) for variable in variables]
        operation = Operation(name, inputs, outputs, equation, site)
        self.operations.append(operation)
        self.makers.update(dict.fromkeys(outputs, operation))
        return outputs

    def _known(self, variables: Sequence[Any]) -> list[int]:
        return [self._constant(x.aval, x.val) if isinstance(x, Literal) else self._values[id(x)] for x in variables]


def size_of(flow: Dataflow, values: Collection[int]) -> int:
    return sum(map(flow.size, values))


def _open(jaxpr: Any) -> Any:
    """A jaxpr without the constants that close it."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def _encloses_marks(equation: Any) -> bool:
    return any(map(_marks_in, nested_jaxprs(equation)))


def _marks_in(jaxpr: Any) -> list[Differentiated]:
    made = (id(variable) for equation in jaxpr.eqns for variable in equation.outvars)
    return [marks.traced[key] for key in made if key in marks.traced]


def nested_jaxprs(equation: Any) -> Iterator[Any]:
    for jaxpr in jaxprs_in_params(equation.params):
        yield jaxpr
        for inner in jaxpr.eqns:
            yield from nested_jaxprs(inner)
