"""How a worker's memory went, and what held it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensortap.core.format.events.profile import MemoryEvent
from tensortap.core.format.usage import STEP_MEMORY
from tensortap.core.stacks import Frame
from tensortap.trials.analysis.stored import events_of, usage_of
from tensortap.trials.profile.places import frame_of
from tensortap.trials.reader.trial import TrialReader

KINDS = {"host": "Memory", "device": "The device's memory", "loaders": "The memory of the data loader's processes"}
#: Growth is measured between these shares of the run. What comes before the first is warm-up.
_MARKS = (0.2, 0.4, 0.6, 0.8, 1.0)
#: Each part of the run must grow by at least this share of the mean, or the growth has ended.
_STEADY = 0.3
_FEWEST_RECORDS = 6


@dataclass(frozen=True)
class Holder:
    """A variable of the script's, as `MemoryEvent` describes it."""

    name: str
    size: float
    items: int
    graphs: bool
    most_items: int | None
    grows: bool
    frame: Frame | None

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> Holder:
        members = (stored[name] for name in ("name", "bytes", "items", "graphs", "most_items", "grows"))
        name, size, items, graphs, most_items, grows = members
        return cls(str(name), float(size), int(items), graphs, most_items, grows, frame_of(stored["frame"]))


@dataclass(frozen=True)
class Growth:
    """Memory of one of the `KINDS` that was still growing when the record ended. Sizes are in bytes."""

    kind: str
    first_step: int
    last_step: int
    first: float
    last: float
    per_step: float


class MemoryUse:
    """One worker's memory at the ends of its steps. `search` is the latest search for what holds it."""

    def __init__(self, trial: TrialReader, worker: str) -> None:
        self.worker = worker
        self.rows = usage_of(trial, worker, STEP_MEMORY)
        searches = [event for event in events_of(trial, MemoryEvent) if event.worker == worker]
        self.search = searches[-1] if searches else None
        self.holders = [Holder.of(stored) for stored in self.search.holders] if self.search else []

    def peak(self, kind: str) -> float:
        values = self.rows.get(kind, np.empty(0))
        return float(values[np.isfinite(values)].max()) if np.isfinite(values).any() else math.nan

    def growths(self) -> Iterator[Growth]:
        """What is freed later does not count, so a peak at each evaluation is no growth."""
        for kind in KINDS if self.rows else ():
            is_known = np.isfinite(self.rows[kind])
            steps = self.rows["step"][is_known]
            if len(steps) >= _FEWEST_RECORDS and steps[-1] > steps[0]:
                floor = np.minimum.accumulate(self.rows[kind][is_known][::-1])[::-1]
                marks = steps[0] + np.array(_MARKS) * (steps[-1] - steps[0])
                rises = np.diff(np.interp(marks, steps, floor))
                if rises.min() > _STEADY * rises.mean() > 0:
                    per_step = rises.sum() / (marks[-1] - marks[0])
                    yield Growth(kind, int(steps[0]), int(steps[-1]), floor[0], floor[-1], per_step)

    def steps_left(self, growth: Growth) -> float:
        """Until memory runs out at that rate. NaN if the limit is not known."""
        if (search := self.search) is None or growth.kind == "loaders":
            return math.nan
        limit = search.device + search.free_device if growth.kind == "device" else search.host + search.free_host
        return max(limit - growth.last, 0) / growth.per_step
