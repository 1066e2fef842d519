"""What a reader accepts. A trial may come from anyone, so its claims are checked before anything is sized by them.

The checks raise `ValueError`, which callers turn into a `FormatError` that names the object.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from tensortap.core.modes import ModeKeys
from tensortap.core.statistics import GROUPS, Floats

Value = TypeVar("Value")

#: A segment's header with its table of steps, and the JSON in that header.
HEAD_BYTES, JSON_BYTES = 256 << 20, 32 << 20
MARKER_BYTES = 16 << 20
#: The objects, lists and members of one JSON text. Parsed, each takes far more memory than its text.
JSON_VALUES = 4_000_000
NESTING = 32
DIMENSIONS = 32
#: Of a tensor, and of one that is stored sparse or in shards and has to be made whole.
ELEMENTS, ASSEMBLED_ELEMENTS = 1 << 48, 1 << 33
STEPS = 1 << 48
#: Of a column of scalars, which stores one number for a whole tensor.
_SCALAR_ELEMENTS = 1

_MODES = [mode.value for mode in ModeKeys]
#: The members that readers rely on, with their types.
_EVENTS: Mapping[str, Mapping[str, type]] = {
    "gap": {"what": str, "reason": str},
    "incident": {
        **dict.fromkeys(("stage", "model", "layer", "layer_type", "called"), str),
        "saved_at": int,
        "exact": bool,
        "missing": dict,
        "facts": dict,
    },
}
STAGES = ("input", "forward", "loss", "backward", "update")


def parse_json(text: bytes | str, most_bytes: int = JSON_BYTES) -> Any:
    data = text.encode(errors="replace") if isinstance(text, str) else text
    if len(data) > most_bytes:
        raise ValueError(f"its JSON is longer than the limit of {most_bytes} bytes")
    if len(data) > JSON_VALUES and sum(map(data.count, (b",", b"[", b"{"))) > JSON_VALUES:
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
    members = {"step": int, **_EVENTS.get(typed(typed(event, dict).get("type"), str), {})}
    check_members(event, members, *members)
    count(event.get("count", 0) if event["type"] == "gap" else 0)
    if event["type"] == "incident" and (event["stage"] not in STAGES or not 0 <= event["saved_at"] < STEPS):
        raise ValueError("its stage or its step is unknown")
    return shallow(dict(event))


def check_fields(fields: Sequence[Any], more: Sequence[str]) -> tuple[str, ...]:
    """Fields come in whole groups. `more` is a further group."""
    names = {typed(name, str) for name in fields}
    groups = [*GROUPS.values(), more]
    if len(names) < len(fields) or any(0 < len(names.intersection(group)) < len(group) for group in groups):
        raise ValueError("a layout repeats a field, or has only part of a group")
    return tuple(fields)


def check_steps(table: Floats) -> None:
    """Its columns are a mode, and then counts."""
    if not np.isin(table[:, 0], _MODES).all() or not _are_counts(table[:, 1:], STEPS - 1):
        raise ValueError(f"a mode is unknown, or a step or a size is not from 0 to the limit of {STEPS - 1}")


def check_records(table: Floats, ndim: int, are_scalars: bool) -> None:
    check_steps(table[:, : 2 + ndim])
    most = _SCALAR_ELEMENTS if are_scalars else ELEMENTS
    with np.errstate(over="ignore"):
        if ndim and (np.maximum(table[:, 2 : 2 + ndim], 1).prod(axis=1) > most).any():
            raise ValueError(f"a tensor has more than the limit of {most} elements")


def check_places(table: Floats) -> None:
    if not _are_counts(table, 1 << 53):
        raise ValueError("a tensor's place in its file is not a number")


def _are_counts(table: Floats, most: int) -> bool:
    return not table.size or bool(table.min() >= 0 and table.max() <= most)
