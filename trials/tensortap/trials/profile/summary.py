"""A trial's profile as plain data."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from typing import Any

from tensortap.core.errors import TensortapError
from tensortap.core.format.events.profile import RecompileEvent
from tensortap.trials.analysis.stored import events_of
from tensortap.trials.profile.memory import KINDS, MemoryUse
from tensortap.trials.profile.places import frame_of
from tensortap.trials.profile.timing import Site, Stretch, Timing, timings_of, why_no_profile
from tensortap.trials.reader.trial import TrialReader
from tensortap.trials.trial import Trial, create_trial, no_refresh

_MOST_FUNCTIONS = 12


@dataclass(frozen=True)
class Profile:
    """Where a step's time and memory go. docs/trials.md lists the members of each of the `workers`."""

    workers: list[dict[str, Any]]

    def to_json(self) -> dict[str, Any]:
        return {"workers": self.workers}


def profile(trial: Trial | str | os.PathLike[str]) -> Profile:
    """Raises `TensortapError` with the reason if the trial has no profile."""
    trial = trial if isinstance(trial, Trial) else create_trial(trial)
    _ = trial.status  # a live trial catches up here
    with no_refresh(trial):
        whole = trial.with_health_record()
        if not (timings := timings_of(whole)):
            raise TensortapError(f"{trial.path} has no profile. {why_no_profile(whole)}")
        return Profile([_of_worker(whole, timing) for timing in timings])


def recompilations(trial: TrialReader, worker: str) -> list[RecompileEvent]:
    """The latest event of each function, the most often compiled first."""
    latest = {tuple(event.frame): event for event in events_of(trial, RecompileEvent) if event.worker == worker}
    return sorted(latest.values(), key=lambda event: -event.count)


def _of_worker(trial: TrialReader, timing: Timing) -> dict[str, Any]:
    whole = timing.whole
    memory = MemoryUse(trial, timing.worker)
    growths = {growth.kind: growth.per_step for growth in memory.growths()}
    return {
        "worker": timing.worker,
        "steps": int(timing.steps[-1]),
        "clock": "device" if timing.is_timed_on_device else "host",
        "step_seconds": whole.per_step(whole.seconds) if whole.steps else None,
        "start_seconds": timing.start.seconds,
        "end_seconds": timing.after_last_step,
        "phases": {
            phase: {"seconds": seconds, "step_seconds": whole.per_step(seconds), "share": whole.share(phase)}
            for phase, seconds in whole.phases.items()
            if seconds
        },
        "functions": [_of_site(site, whole) for site in whole.sites[:_MOST_FUNCTIONS] if site.seconds],
        "start_functions": [_of_site(site, timing.start) for site in timing.start.sites[:3]],
        "memory": {
            kind: {"peak_bytes": peak, "growth_per_step": growths.get(kind, 0.0)}
            for kind in KINDS
            if not math.isnan(peak := memory.peak(kind))
        },
        "holders": [
            {"name": one.name, "bytes": one.size, "grows": one.grows, "place": one.frame and one.frame.place}
            for one in memory.holders
        ],
        "recompilations": [
            {"function": str(frame_of(event.frame)), "count": event.count, "reason": event.detail}
            for event in recompilations(trial, timing.worker)
        ],
    }


def _of_site(site: Site, stretch: Stretch) -> dict[str, Any]:
    """The share of another thread or process is that of all the time that such were at work."""
    others = sum(one.seconds for one in stretch.of(site.source))
    return {
        "function": site.place.frame.function,
        "place": site.place.frame.place,
        "inside": str(site.place.inside) if site.place.frames and site.place.inside else None,
        "phase": site.phase,
        "source": site.source,
        "seconds": site.seconds,
        "share": site.seconds / ((stretch.seconds if site.source == "training" else others) or math.inf),
    }
