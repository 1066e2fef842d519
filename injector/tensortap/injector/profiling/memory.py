"""Follows the memory at the ends of steps, and looks for what holds it when it keeps growing or runs out."""

from __future__ import annotations

import re
from collections.abc import Iterable
from types import FrameType
from typing import Any

from tensortap.core import machine
from tensortap.core.format.events.profile import MemoryEvent
from tensortap.injector.profiling.framework import Framework
from tensortap.injector.profiling.holders import Holder, find_holders
from tensortap.injector.profiling.writers import writer_of

#: The first steps allocate gradients, the optimizer's state and buffers.
_WARM_UP_STEPS = 3
_RISE_BYTES = 8 << 20
_RISES_BEFORE_A_SEARCH = 4
_MOST_HOLDERS = 4
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|bad_alloc|OOM when|Cannot allocate memory", re.I)


def is_out_of_memory(error: BaseException | None) -> bool:
    return isinstance(error, MemoryError) or bool(error and _OUT_OF_MEMORY.search(" ".join(map(str, error.args))))


class _Level:
    """One kind of memory's highest level. A search is due after a few rises, and then as the growth mounts."""

    def __init__(self) -> None:
        self._first = self._mark = 0.0
        self._rises = 0

    def is_search_due(self, used: float, is_warming_up: bool) -> bool:
        if is_warming_up or not self._mark:
            self._first = self._mark = used
        has_searched = self._rises >= _RISES_BEFORE_A_SEARCH
        if not used >= self._mark + max(_RISE_BYTES, (self._mark - self._first) / 2 * has_searched):
            return False
        self._mark = used
        self._rises += 1
        return self._rises >= _RISES_BEFORE_A_SEARCH


class Memory:
    def __init__(self) -> None:
        self._host = _Level()
        self._device = _Level()
        self._earlier: dict[tuple[str, str], Holder] | None = None

    def is_search_due(self, steps: int, host: float, device: float) -> bool:
        is_warming_up = steps <= _WARM_UP_STEPS
        return self._host.is_search_due(host, is_warming_up) | self._device.is_search_due(device, is_warming_up)

    def search(self, frames: Iterable[FrameType], framework: Framework, error: str = "") -> MemoryEvent:
        """Notes the largest variables, and whatever has more items than at the search before."""
        holders = sorted(find_holders(frames, framework), key=lambda holder: -holder.bytes)
        earlier = self._earlier
        self._earlier = {_key(holder): holder for holder in holders}
        growing = [one for one in holders if earlier and one.items > getattr(earlier.get(_key(one)), "items", 0)]
        largest = [one for one in holders if one.is_variable and one not in growing]
        device = framework.device_bytes()
        return MemoryEvent(
            holders=[
                *(_stored(one, True) for one in growing[:_MOST_HOLDERS]),
                *(_stored(one, False) for one in largest[:_MOST_HOLDERS]),
            ],
            host=machine.resident_bytes(),
            device=device,
            free_host=machine.free_bytes(),
            free_device=framework.device_capacity() - device,
            error=error,
        )


def _key(holder: Holder) -> tuple[str, str]:
    return holder.scope.function, holder.name


def _stored(holder: Holder, grows: bool) -> dict[str, Any]:
    return {
        "name": holder.name,
        "bytes": round(holder.bytes),
        "items": holder.items,
        "graphs": holder.graphs,
        "most_items": holder.most_items,
        "grows": grows,
        "frame": writer_of(holder) if holder.items else None,
    }
