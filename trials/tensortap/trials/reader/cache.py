"""Saves requests when reading a trial's index objects, which never change."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tensortap.core.stores import Store

Item = TypeVar("Item")
Result = TypeVar("Result")
_WHOLE_UP_TO = 2 << 20
_MOST_BYTES = 96 << 20
_THREADS = 16


def in_parallel(work: Callable[[Item], Result], items: Iterable[Item], store: Store) -> list[Result]:
    """Threads hide S3's latency. On a folder they only fight over the GIL."""
    items = list(items)
    if len(items) < 2 or "://" not in store.location:
        return [work(item) for item in items]
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(work, items))


class CachedReads:
    """Small objects are fetched whole, once. Of large ones, the most recently used ranges are kept."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.location = store.location
        self.sizes: dict[str, int] = {}
        #: Objects that are not worth fetching whole, since most of their content was read before it was merged.
        self.in_part: set[str] = set()
        self._kept: OrderedDict[tuple[str, int, int | None], bytes] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def read(self, key: str, start: int = 0, stop: int | None = None) -> bytes:
        if self.sizes.get(key, _WHOLE_UP_TO + 1) <= _WHOLE_UP_TO and key not in self.in_part:
            return self._read(key, 0, None)[start:stop]
        return self._read(key, start, stop)

    def _read(self, key: str, start: int, stop: int | None) -> bytes:
        with self._lock:
            if (data := self._kept.get((key, start, stop))) is not None:
                self._kept.move_to_end((key, start, stop))
                return data
        data = self._store.read(key, start, stop)
        with self._lock:
            self._bytes += len(data) - len(self._kept.get((key, start, stop), b""))
            self._kept[key, start, stop] = data
            while self._bytes > _MOST_BYTES:
                self._bytes -= len(self._kept.popitem(last=False)[1])
        return data
