"""What a trial lacks, and why."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

NOTHING = "Nothing captured"


@dataclass(frozen=True)
class Gap:
    """`step` is the TRAIN step at which it was first noticed, where that is known."""

    what: str
    reason: str
    step: int | None = None
    worker: str | None = None


def noted_gaps(events: Iterable[Mapping[str, Any]]) -> list[Gap]:
    """One for each thing and reason, however many workers noted it and however often."""
    counts: Counter[tuple[str, str]] = Counter()
    first: dict[tuple[str, str], Mapping[str, Any]] = {}
    for event in events:
        counts[event["what"], event["reason"]] += event.get("count", 0)
        first.setdefault((event["what"], event["reason"]), event)
    return [
        Gap(
            f"{what} ({counts[what, reason]} lost)" if counts[what, reason] else what,
            reason,
            event["step"],
            event["worker"],
        )
        for (what, reason), event in first.items()
    ]
