"""What a trial lacks, and why."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any

from tensortap.trials.view import View

NOTHING = "Nothing captured"


@dataclass(frozen=True)
class Gap:
    """`step` is the TRAIN step at which it was first noticed, where that is known."""

    what: str
    reason: str
    step: int | None = None
    worker: str | None = None


def gaps_of(view: View) -> list[Gap]:
    events = [event for event in view.events("gap") if not (event["what"] == NOTHING and view.catalogue)]
    counts: Counter[tuple[str, str]] = Counter()
    first: dict[tuple[str, str], dict[str, Any]] = {}
    for event in events:
        counts[event["what"], event["reason"]] += event.get("count", 0)
        first.setdefault((event["what"], event["reason"]), event)
    gaps = [
        Gap(
            f"{what} ({counts[what, reason]} lost)" if counts[what, reason] else what,
            reason,
            event["step"],
            event["worker"],
        )
        for (what, reason), event in first.items()
    ]
    for worker in view.loaded:
        gaps += [Gap("Some steps", reason, worker=worker.name) for reason in worker.damage]
        if not (worker.listing.ended or view.is_running):
            gaps.append(
                Gap("The last few seconds", "The process was ended before it could write them.", worker=worker.name)
            )
    if not (view.catalogue or view.is_running or any(gap.what == NOTHING for gap in gaps)):
        reason = (
            "The process was ended before it wrote its first step."
            if view.workers
            else "No Python process with tensortap installed ran a model or an optimizer of a supported framework."
        )
        gaps.insert(0, Gap(NOTHING, reason))
    return gaps
