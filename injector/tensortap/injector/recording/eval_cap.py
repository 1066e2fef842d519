"""Keeps a long evaluation, or generation token by token, from flooding the trial."""

from __future__ import annotations

from collections import Counter


class EvalCap:
    """Each collection is saved at no more than `most` steps of one pass, which is the steps between two TRAIN steps."""

    def __init__(self, most: int | None) -> None:
        self._most, self._train_steps = most, 0
        self._saved: Counter[int] = Counter()

    def allowed(self, due: int, train_steps: int) -> int:
        if train_steps != self._train_steps:
            self._train_steps, self._saved = train_steps, Counter()
        return due if self._most is None else sum(bit for bit in _bits(due) if self._saved[bit] < self._most)

    def count(self, saved: int) -> None:
        self._saved.update(_bits(saved))


def _bits(collections: int) -> list[int]:
    return [1 << place for place in range(collections.bit_length()) if collections >> place & 1]
