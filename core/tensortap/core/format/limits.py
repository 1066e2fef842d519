"""What a reader accepts. A trial may come from anyone, so its claims are checked before anything is sized by them.

The checks raise `ValueError`, which callers turn into a `FormatError` that names the object.
"""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

import numpy as np

from tensortap.core.format.events.base import GapEvent, OptimizerEvent
from tensortap.core.format.events.incidents import STAGES, IncidentEvent, IncidentPlaceEvent, SpikeEndEvent
from tensortap.core.modes import ModeKeys
from tensortap.core.statistics import GROUPS, Floats

Value = TypeVar("Value")

#: A segment's header, with its table of steps.
HEAD_BYTES = 256 << 20
#: The JSON in that header.
JSON_BYTES = 32 << 20
#: The objects, lists and members of one JSON text. `json.loads` has no such limit, and parses empty lists into 45
#: times as much memory as their text.
JSON_VALUES = 4_000_000
MARKER_BYTES = 16 << 20
NESTING = 32
DIMENSIONS = 32
ELEMENTS = 1 << 48
#: The elements of a tensor that is stored sparse or in shards, and has to be made whole.
ASSEMBLED_ELEMENTS = 1 << 33
STEPS = 1 << 48
#: A column of scalars stores one number for a whole tensor.
_SCALAR_ELEMENTS = 1

_MODES = [mode.value for mode in ModeKeys]
#: The events that are read outside a rule. A malformed event of another type only stops the rule that reads it.
_CHECKED_EVENTS = {
    kind.type: kind for kind in (GapEvent, IncidentEvent, IncidentPlaceEvent, OptimizerEvent, SpikeEndEvent)
}
_hints = functools.cache(get_type_hints)


def parse_json(text: bytes | str, most_bytes: int = JSON_BYTES) -> Any:
    if len(text) > most_bytes:
        raise ValueError(f"its JSON is longer than the limit of {most_bytes} bytes")
    marks: Any = ",[{" if isinstance(text, str) else b",[{"
    if len(text) > JSON_VALUES and sum(map(text.count, marks)) > JSON_VALUES:
        raise ValueError(f"its JSON has more than the limit of {JSON_VALUES} values")
    try:
        return json.loads(text)
    except RecursionError:
        raise _too_deep() from None


def shallow(value: Value) -> Value:
    level: list[Any] = [value]
    for _ in range(NESTING):
        level = [inner for outer in level for inner in _members(outer) if isinstance(inner, dict | list)]
        if not level:
            return value
    raise _too_deep()


def _members(value: Any) -> Any:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


def _too_deep() -> ValueError:
    return ValueError(f"its JSON is nested deeper than the limit of {NESTING}")


def typed(value: Any, kind: type[Value]) -> Value:
    if type(value) is not kind:
        raise ValueError(f"a {type(value).__name__} stands where a {kind.__name__} belongs")
    return value


def count(value: Any, most: int = STEPS) -> int:
    if not 0 <= typed(value, int) <= most:
        raise ValueError(f"a count is negative or above the limit of {most}")
    return int(value)


def check_members(entry: Any, kinds: Mapping[str, Any], *required: str) -> None:
    for name, kind in kinds.items():
        if (name in typed(entry, dict) or name in required) and not isinstance(entry.get(name), kind):
            raise ValueError(f"it has no proper {name}")


def check_event(event: Any) -> dict[str, Any]:
    check_members(event, {"type": str, "step": int}, "type", "step")
    if kind := _CHECKED_EVENTS.get(event["type"]):
        hints = _hints(kind)
        for member in dataclasses.fields(kind):
            is_needed = member.name in event or member.default is dataclasses.MISSING
            if is_needed and not _has_type(event.get(member.name), hints[member.name]):
                raise ValueError(f"it has no proper {member.name}")
    if kind is GapEvent:
        count(event.get("count") or 0)
    if kind in (IncidentEvent, IncidentPlaceEvent) and event["stage"] not in STAGES:
        raise ValueError("its stage is unknown")
    if kind is IncidentEvent:
        count(event["saved_at"], STEPS - 1)
    return shallow(dict(event))


def _has_type(value: Any, hint: Any) -> bool:
    origin = get_origin(hint)
    if origin is UnionType:
        return any(_has_type(value, option) for option in get_args(hint))
    if origin is Sequence:
        return type(value) is list and all(_has_type(item, get_args(hint)[0]) for item in value)
    return type(value) is (dict if origin is Mapping else hint)


def check_fields(fields: Sequence[Any], more: Sequence[str]) -> tuple[str, ...]:
    """Fields come in whole groups. `more` is a further group."""
    names = {typed(name, str) for name in fields}
    groups = [*GROUPS.values(), more]
    if len(names) < len(fields) or any(0 < len(names.intersection(group)) < len(group) for group in groups):
        raise ValueError("a layout repeats a field, or has only part of a group")
    return tuple(fields)


def check_steps(table: Floats) -> None:
    """The table's first column is a mode, and the others are counts."""
    known = sum(np.count_nonzero(table[:, 0] == mode) for mode in _MODES)  # faster than np.isin
    if known < len(table) or not _are_counts(table[:, 1:], STEPS - 1):
        raise ValueError(f"a mode is unknown, or a step or a size is not from 0 to the limit of {STEPS - 1}")


def check_records(table: Floats, ndim: int, are_scalars: bool) -> None:
    table = np.asfortranarray(table[:, : 2 + ndim])  # NumPy is several times faster along contiguous columns
    check_steps(table)
    most = _SCALAR_ELEMENTS if are_scalars else ELEMENTS
    with np.errstate(over="ignore"):
        if ndim and (np.maximum(table[:, 2 : 2 + ndim], 1).prod(axis=1) > most).any():
            raise ValueError(f"a tensor has more than the limit of {most} elements")


def check_places(table: Floats) -> None:
    if not _are_counts(table, 1 << 53):
        raise ValueError("a tensor's place in its file is not a number")


def _are_counts(table: Floats, most: int) -> bool:
    return not table.size or bool(table.min() >= 0 and table.max() <= most)
