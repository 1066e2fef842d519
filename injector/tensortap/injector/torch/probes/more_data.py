"""Whether a script that trains on one batch has more data. If it has none, that is full-batch training."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from tensortap.injector.profiling.frames import variables_of
from tensortap.injector.torch import private
from tensortap.injector.torch.context import script_frames

#: A training split may be as little as half of the data.
_LARGER = 3
_MOST_OBJECTS = 2000
_MOST_ITEMS = 64
_DEPTH = 2
#: A smaller input, such as a boundary point, is found in other arrays by chance.
_LEAST_ELEMENTS = 16
_COMPARED_COLUMNS = 64
_COMPARED_ROWS = 100_000


class Search:
    """A search of the script's variables for more data than one batch.

    Made at one step and concluded a few later, to see which of the script's arrays last that long.
    """

    def __init__(self, batch: torch.Tensor) -> None:
        self._origin = weakref.ref(_origin(batch))
        self._as_long = [weakref.ref(item) for item in _script_objects() if _rows(item) == _rows(batch)]

    def conclude(self, batch: torch.Tensor) -> dict[str, Any]:
        """The result: `evidence` is `loader`, `array`, `regenerated` or empty, and `available` counts the samples."""
        rows = _rows(batch)
        objects = list(_script_objects())
        facts = {"rows": rows, "available": 0, "evidence": ""}
        if not rows:
            return facts
        loaders = [(item.batch_size, _length(item.dataset)) for item in objects if issubclass(type(item), DataLoader)]
        if any(length == rows for _, length in loaders):
            return facts
        if available := max((length for size, length in loaders if size == rows and length > rows), default=0):
            return {**facts, "available": available, "evidence": "loader"}
        larger = [item for item in (_origin(batch), *objects) if _rows(item) >= _LARGER * rows]
        # A column of numbers lies close to any value, so it proves something only if the batch is a view of it.
        larger = [item for item in larger if item is _origin(batch) or batch.numel() > rows]
        if available := min((_rows(item) for item in larger if _contains(item, batch)), default=0):
            return {**facts, "available": available, "evidence": "array"}
        if batches := max((len(item) for item in objects if _lists(item, batch)), default=0):
            return {**facts, "available": batches * rows, "evidence": "array"}
        is_new = self._origin() is not _origin(batch) and all(item() is None for item in self._as_long)
        return {**facts, "evidence": "regenerated"} if is_new and _looks_random(batch) else facts


def _origin(batch: torch.Tensor) -> torch.Tensor:
    base = private.view_base(batch)
    return base if base is not None and type(base) is torch.Tensor else batch


def _rows(item: Any) -> int:
    is_data = type(item) is np.ndarray or (
        type(item) is torch.Tensor and item.grad_fn is None and item.layout is torch.strided and not item.is_nested
    )
    return len(item) if is_data and item.ndim else 0


def _length(dataset: Any) -> int:
    try:
        return len(dataset)
    except (TypeError, NotImplementedError):
        return 0


def _contains(data: Any, batch: torch.Tensor) -> bool:
    """Whether the batch's first sample is one of the rows or, for a stream of tokens, a stretch of it."""
    first = _on_host(batch[:1]).reshape(-1)
    if batch.numel() < _LEAST_ELEMENTS:
        return False
    if data.ndim == 1 and first.size > 1:
        stream = _on_host(data[:_COMPARED_ROWS])
        first = first[:_COMPARED_COLUMNS]
        starts = np.flatnonzero(stream[: max(len(stream) - len(first) + 1, 0)] == first[0])
        for offset, value in enumerate(first):
            starts = starts[stream[starts + offset] == value]
        return bool(starts.size) and len(data) >= _LARGER * batch.numel()
    # Tokens are often stored with one more column, for the targets.
    if math.prod(data.shape[1:]) - first.size not in (0, 1):
        return False
    columns = np.arange(first.size)[:: max(first.size // _COMPARED_COLUMNS, 1)].tolist()
    table = _on_host(data[:_COMPARED_ROWS].reshape(min(len(data), _COMPARED_ROWS), -1)[:, columns])
    return bool(table.size and np.isclose(table, first[columns], rtol=1e-3).all(axis=1).any())


def _on_host(data: Any) -> Any:
    if isinstance(data, np.ndarray):
        return data.astype(np.float32) if data.dtype.kind in "biuf" else np.empty(0)
    return torch.real(data.detach()).to("cpu", torch.float32, copy=True).numpy()


def _lists(item: Any, batch: torch.Tensor) -> bool:
    """Whether this is a list of different batches that holds ours."""
    if type(item) is not list or len(item) < _LARGER:
        return False
    heads = [entry[0] if type(entry) in (tuple, list) and entry else entry for entry in item[:_MOST_OBJECTS]]
    alike = [head for head in heads if _rows(head) and head.shape == batch.shape]
    return len(set(map(id, alike))) >= _LARGER and any(head is batch for head in alike)


def _looks_random(batch: torch.Tensor) -> bool:
    """Whether a batch is unlike a grid of coordinates or a range of positions, which scripts do make anew."""
    steps = np.diff(_on_host(batch.reshape(len(batch), -1)[:, 0]))
    return len(np.unique(steps.round(4))) > max(len(steps) / 4, 4) and bool((steps > 0).any() and (steps < 0).any())


def _script_objects() -> Iterator[Any]:
    """The variables of the script's running functions, and what they hold. No code of the script's is run."""
    seen: set[int] = set()
    level = [value for frame in script_frames() for value in variables_of(frame).values()]
    for _ in range(_DEPTH + 1):
        level = list({id(item): item for item in level if id(item) not in seen}.values())[:_MOST_OBJECTS]
        seen.update(map(id, level))
        yield from level
        level = [member for item in level for member in itertools.islice(_members(item), _MOST_ITEMS)]


def _members(item: Any) -> Any:
    kind = type(item)
    if kind in (list, tuple, dict):
        return item.values() if kind is dict else item
    if issubclass(kind, ModuleType | type | torch.Tensor) or kind.__module__ == "builtins":
        return ()
    try:
        return object.__getattribute__(item, "__dict__").values()
    except AttributeError:
        return ()
