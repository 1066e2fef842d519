"""Finding the tensors in what modules take and return."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

#: Of one layer's inputs, or of its outputs.
MOST_TENSORS = 16
_MOST_ITEMS, _MOST_DEPTH = 256, 4


def tensors_in(value: Any) -> list[torch.Tensor]:
    """In order, through tuples, lists, mappings and dataclasses. A `PackedSequence` is a tuple."""
    if isinstance(value, torch.Tensor):
        return [value]
    if type(value) is tuple and len(value) == 1 and isinstance(value[0], torch.Tensor):
        return [value[0]]
    found: list[torch.Tensor] = []
    _collect(value, found, _MOST_DEPTH)
    return found[:MOST_TENSORS]


def _collect(value: Any, found: list[torch.Tensor], depth: int) -> None:
    if isinstance(value, tuple | list):
        items = value[:_MOST_ITEMS]
    elif isinstance(value, Mapping):
        items = list(value.values())
    elif dataclasses.is_dataclass(type(value)):
        items = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    else:
        return
    for item in items:
        if isinstance(item, torch.Tensor):
            found.append(item)
        elif depth and len(found) < MOST_TENSORS:
            _collect(item, found, depth - 1)
