"""Readings of steps that all hold the same tensors, as bare numbers.

A step costs the training thread one list, and the writer turns many steps into records at once. Small tensors come as
their elements, since asking the framework for the statistics of each would cost more than computing them here.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from operator import or_

import numpy as np
from numpy.typing import NDArray

from tensortap.core.statistics import Floats, moments_of_runs
from tensortap.injector.recording.selection import Target

Place = tuple[Target, Sequence[int]]
Elements = NDArray[np.float32] | None


class Layout:
    """Each tensor's column and shape. A row has the fields of the `given` ones, and the elements of the `packed`."""

    def __init__(self, given: Sequence[Place], packed: Sequence[Place] = ()) -> None:
        self.given, self.packed = given, packed
        self.collections = reduce(or_, (target.collections for target, _ in (*given, *packed)), 0)

    def split(self, fields: Sequence[Sequence[float]], elements: Sequence[Elements]) -> Iterator[tuple[Place, Floats]]:
        """Each tensor's fields, with a line for each row."""
        table, start = np.array(fields, np.float64), 0
        for place in self.given:
            yield place, table[:, start : (start := start + len(place[0].column.fields))]
        if self.packed:
            sizes = [math.prod(shape) for _, shape in self.packed]
            yield from zip(self.packed, moments_of_runs(np.array(elements, np.float64), sizes), strict=True)


Row = tuple[Layout, Sequence[float], Elements]
#: A TRAIN step with nothing but rows: its number, its global number, the time, and the rows.
RowStep = tuple[int, int, float, Sequence[Row]]


class Rows:
    """Those that the writer has yet to turn into records. `size` is about their bytes."""

    def __init__(self) -> None:
        self._waiting: dict[Layout, list[tuple[int, Sequence[float], Elements]]] = {}
        self.size = 0

    def add(self, step: int, rows: Sequence[Row]) -> None:
        for layout, fields, elements in rows:
            self._waiting.setdefault(layout, []).append((step, fields, elements))
            self.size += 8 * len(fields) + (0 if elements is None else elements.nbytes)

    def take(self, mode: int) -> Iterator[tuple[Target, Floats]]:
        waiting, self._waiting, self.size = self._waiting, {}, 0
        for layout, rows in waiting.items():
            steps, fields, elements = zip(*rows, strict=True)
            numbers = np.array(steps)
            for (target, shape), table in layout.split(fields, elements):
                records, start = np.empty((len(rows), target.column.width)), 2 + len(shape)
                records[:, :start] = (mode, 0, *shape)
                records[:, 1], records[:, start:] = numbers, table
                yield target, records
