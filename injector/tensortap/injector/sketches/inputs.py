"""Measures the inputs of training: their scale, and how often rows and batches repeat."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from tensortap.core.format.events.data import InputSketchEvent
from tensortap.injector.sketches.batch import Array, Batch, labels_of, share

#: Features are measured on at most this many rows.
_MOST_MEASURED = 1024
_ENTROPY_ROWS = 256
_ENTROPY_FEATURES = 64


class Rows:
    """The sampled rows of some batches of one model. Features are measured on the batches of the commonest shape."""

    def __init__(self, batches: Sequence[Batch], until: int) -> None:
        self.batches = batches
        self.model = batches[0].model
        self.keys = [key for batch in batches for key in batch.keys]
        self.shape = Counter(batch.shape for batch in batches).most_common(1)[0][0]
        self.are_samples = all(batch.has_all_inputs for batch in batches)
        self.is_float = batches[0].inputs[0].dtype.kind == "f"
        #: The members that every sketch has.
        self.about: dict[str, Any] = {"step": batches[0].step, "model": self.model, "until": until}
        self.about["rows"] = len(self.keys)

    @cached_property
    def labels(self) -> list[Array]:
        """For each batch, a label for each row. Empty unless all batches have one target of that form."""
        found = [labels_of(batch.targets[0]) if len(batch.targets) == 1 else None for batch in self.batches]
        return [] if any(one is None for one in found) else [one for one in found if one is not None]

    @cached_property
    def table(self) -> tuple[Array, Array | None]:
        """Different rows of the first input, taken evenly from all batches, and their labels."""
        places: dict[int, tuple[int, int]] = {}
        for number, batch in enumerate(self.batches):
            if batch.shape == self.shape:
                places |= {key: (number, row) for row, key in enumerate(batch.keys) if key not in places}
        chosen = list(places.values())[:: math.ceil(len(places) / _MOST_MEASURED) | 1]
        values = np.array([self.batches[number].inputs[0][row] for number, row in chosen], np.float32)
        labels = np.array([self.labels[number][row] for number, row in chosen]) if self.labels else None
        return values, labels

    @cached_property
    def moments(self) -> tuple[Array, Array]:
        """The mean and the standard deviation of each feature."""
        values, _ = self.table
        return values.mean(0, dtype=np.float64), values.std(0, dtype=np.float64)

    @property
    def scale(self) -> dict[str, Any]:
        means, deviations = self.moments
        return {"mean": float(means.mean()), "std": math.sqrt(np.mean(deviations**2) + means.var())}


def input_sketch(rows: Rows) -> InputSketchEvent:
    sources = [batch.source for batch in rows.batches if batch.source]
    drawn = {(source.key, index) for source in sources for index in source.indices}
    several = [batch.keys for batch in rows.batches if len(batch.keys) > 1]
    repeats: dict[str, Any] = {
        "indices": len(drawn),
        "distinct_in_batch": share([len(set(keys)) / len(keys) for keys in several]),
        "repeated_batches": _repeated_batches(rows.batches),
    }
    return InputSketchEvent(
        **rows.about,
        **rows.scale,
        **repeats if rows.are_samples else {},
        is_float=rows.is_float,
        features=math.prod(rows.shape),
        row_spread=math.sqrt(np.mean(rows.moments[1] ** 2)),
        distinct=len(set(rows.keys)),
        workers=max((source.workers for source in sources), default=0),
        bits=_bits(rows.table[0]),
    )


def _repeated_batches(batches: Sequence[Batch]) -> float:
    """Only a new delivery counts: a script may use one batch twice, and a sampler may draw the same indices."""
    deliveries = {(by.epoch, tuple(by.indices) or by.number): batch for batch in batches if (by := batch.source)}
    seen = [(batch.source.epoch, *batch.keys) for batch in deliveries.values() if batch.source]
    return 1 - len(set(seen)) / len(seen) if len(seen) >= 8 else math.nan


def _bits(values: Array) -> float:
    part = values[:_ENTROPY_ROWS, :: math.ceil(values.shape[1] / _ENTROPY_FEATURES) | 1]
    shares = [np.unique(column, return_counts=True)[1] / len(part) for column in part.T]
    return float(sum(-(one * np.log2(one)).sum() for one in shares) * values.shape[1] / part.shape[1])
