"""The events that tell two runs apart. A reader adds them to the trial's metadata."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from tensortap.core.format.events.base import Event

SECTIONS = ("git", "seeds", "trainer", "tracker", "versions")
_COUNTS = ("trainable", "frozen")


@dataclass(frozen=True, kw_only=True)
class SetupEvent(Event):
    """Settings that the script has made by the time it trains. `section` is one of `SECTIONS`."""

    type: ClassVar[str] = "setup"
    section: str
    values: Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class ParameterCountEvent(Event):
    """The numbers of elements in a model's parameters. A model's last event stands."""

    type: ClassVar[str] = "parameter_count"
    model: str
    trainable: int
    frozen: int


def with_setup(metadata: Mapping[str, Any], events: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """The metadata, with what one worker's stored events say of its setup. Malformed events are left out."""
    merged = dict(metadata)
    models = {}
    for event in events:
        if event.get("type") == SetupEvent.type:
            section = event.get("section")
            if section in SECTIONS and isinstance(event.get("values"), dict):
                known = merged.get(section)
                merged[section] = (known if isinstance(known, dict) else {}) | event["values"]
        elif event.get("type") == ParameterCountEvent.type and all(type(event.get(one)) is int for one in _COUNTS):
            models[str(event.get("model"))] = event
    if models:
        merged["parameters"] = {kind: sum(one[kind] for one in models.values()) for kind in _COUNTS}
    return merged
