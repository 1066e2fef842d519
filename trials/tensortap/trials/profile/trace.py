"""A trial's profile as a timeline in Chrome's trace format, which Perfetto opens."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from tensortap.core.format.events.profile import StallEvent
from tensortap.trials.analysis.stored import events_of
from tensortap.trials.profile.memory import KINDS, MemoryUse
from tensortap.trials.profile.places import Place
from tensortap.trials.profile.timing import PHASE_NAMES, Timing, timings_of
from tensortap.trials.reader.trial import TrialReader

Event = dict[str, Any]
_TRACKS = ("steps", "hottest functions", "stalls")


def trace_of(trial: TrialReader) -> dict[str, Any]:
    """Each worker is a process. A step's phases have their true lengths, and are drawn in their usual order."""
    timings = timings_of(trial)
    zero = min((timing.times[0] - timing.start.seconds for timing in timings), default=0.0)
    events = []
    for pid, timing in enumerate(timings, 1):
        events.append({"ph": "M", "name": "process_name", "pid": pid, "tid": 0, "args": {"name": timing.worker}})
        for tid, name in enumerate(_TRACKS, 1):
            events.append({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": name}})
        for event in (*_steps(timing), *_functions(timing), *_stalls(trial, timing), *_memory(trial, timing)):
            start, stop = (round(1e6 * (at - zero)) for at in event.pop("span"))
            events.append({**event, "pid": pid, "ts": start, **({"dur": stop - start} if event["ph"] == "X" else {})})
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _slice(name: str, track: int, start: float, stop: float, **details: Any) -> Event:
    return {"ph": "X", "name": name, "tid": track, "span": (start, max(start, stop)), "args": details}


def _steps(timing: Timing) -> Iterator[Event]:
    before = 0
    start = timing.times[0] - timing.start.seconds
    for steps, stop, seconds in zip(timing.steps.tolist(), timing.times.tolist(), timing.seconds, strict=True):
        name = f"step {before}" if steps == before + 1 else f"steps {before} to {steps - 1}"
        yield _slice(name if before else "start and first step", 1, start, stop)
        at = start
        for phase, length in zip(PHASE_NAMES, seconds.tolist(), strict=True):
            if length:
                yield _slice(phase, 1, at, at := min(at + length, stop))
        before = steps
        start = stop


def _functions(timing: Timing) -> Iterator[Event]:
    """For each window of samples, its places side by side, each as long as its samples."""
    for window in timing.windows:
        ends = timing.times[timing.steps <= window.until]
        begun = timing.times[timing.steps <= window.step]
        at = float(begun[-1] if len(begun) else timing.times[0] - timing.start.seconds)
        for site in window.sites if len(ends) else ():
            if site["source"] == "training" and at < ends[-1]:
                place = Place.of(site["frames"], site["inside"])
                stop = min(at + site["seconds"], float(ends[-1]))
                yield _slice(str(place.frame), 2, at, at := stop, phase=site["phase"], stack=str(place))


def _stalls(trial: TrialReader, timing: Timing) -> Iterator[Event]:
    for stall in {one.since: one for one in events_of(trial, StallEvent) if one.worker == timing.worker}.values():
        place = Place.of(stall.frames, stall.inside)
        yield _slice(f"stalled in {place.frame}", 3, stall.since, stall.since + stall.seconds, stack=str(place))


def _memory(trial: TrialReader, timing: Timing) -> Iterator[Event]:
    rows = MemoryUse(trial, timing.worker).rows
    for kind in KINDS if rows else ():
        for at, size in zip(rows["time"].tolist(), rows[kind].tolist(), strict=True):
            if math.isfinite(size):
                yield {"ph": "C", "name": f"{kind} memory", "tid": 0, "span": (at, at), "args": {"MB": size / 1e6}}
