"""Time that is lost unevenly: to recompilation, in later steps, on one rank, or before the first step."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from itertools import pairwise

from tensortap.trials.analysis.record import Record
from tensortap.trials.profile.places import frame_of
from tensortap.trials.profile.summary import recompilations
from tensortap.trials.profile.timing import PHASE_NAMES, Stretch, require_timings
from tensortap.trials.rules import charts
from tensortap.trials.rules.builtin.cost import (
    BY_PHASE,
    LARGE_SHARE,
    RUN_SECONDS,
    cost_text,
    culprit,
    on_worker,
    rule,
    saving_text,
    severity_of,
    timed,
    worst,
)
from tensortap.trials.rules.finding import Finding, Severity
from tensortap.trials.words import duration, number, percent

_FEWEST_COMPILATIONS = 5
_SLOW_START_SECONDS = 10.0
_UNAVOIDABLE = {"import", "download", "network", "person"}


@rule(order=308, explains={"steps_get_slower"})
def recompilation(record: Record) -> Iterator[Finding]:
    """`torch.compile` or `tf.function` compiles the same function again and again."""
    found = []
    for timing in require_timings(record):
        seconds = timing.whole.phases["compile"]
        for event in recompilations(record.trial, timing.worker)[:1]:
            if event.count >= _FEWEST_COMPILATIONS:
                cost = (
                    f" Compiling took {cost_text(timing.whole, seconds)}. {saving_text(timing.whole, seconds)}"
                    if seconds
                    else ""
                )
                message = (
                    f"{event.compiler} has compiled {frame_of(event.frame)} {event.count} times by step {event.step}"
                    f"{on_worker(record, timing)}. The last reason: {event.detail}.{cost}"
                )
                fix = "Pass changing numbers as tensors, pad batches to a few shapes, and compile outside the loop."
                severity: Severity = "warning" if timing.whole.share("compile") >= 0.1 or event.count >= 8 else "note"
                found.append((event.count, Finding(message, fix, None, str(frame_of(event.frame)), severity)))
    yield from worst(found)


@rule(order=310, charts=BY_PHASE[::-1], explains={"slow_code", "slow_data_loading"})
def steps_get_slower(record: Record) -> Iterator[Finding]:
    """A step takes longer and longer, in one place. A machine that gets busier slows all places alike."""
    found = []
    for timing in timed(record):
        parts = [timing.part(one / 4, (one + 1) / 4) for one in range(4)]
        first = parts[0]
        last = parts[-1]
        phase = max(PHASE_NAMES, key=lambda one: last.per_step(last.phases[one]) - first.per_step(first.phases[one]))
        times = [part.per_step(part.phases[phase]) for part in parts]
        rest = [part.per_step(part.seconds - part.phases[phase]) for part in parts]
        rises = [later - earlier for earlier, later in pairwise(times)]
        is_steady = min(rises) > 0.1 * sum(rises) > 0
        stands_out = times[-1] / max(times[0], 1e-9) >= 2 * max(rest[-1] / max(rest[0], 1e-9), 1)
        stands_out |= times[-1] > 3 * times[0] and timing.calm > 0.8
        is_large = times[-1] + rest[-1] >= 1.5 * (times[0] + rest[0])
        if phase == "communication" or not (is_steady and stands_out and is_large):
            continue
        site = culprit(last, phase)
        seconds = timing.whole.phases[phase] - times[0] * timing.whole.steps
        if seconds * (1 if site and site.sleeps else timing.calm) >= RUN_SECONDS:
            message = (
                f"Steps get slower{on_worker(record, timing)}: from {duration(times[0] + rest[0])} "
                f"in the first quarter of the run to {duration(times[-1] + rest[-1])} in the last. "
                f"{PHASE_NAMES[phase].capitalize()} has grown "
                f"to {percent(last.share(phase))} of the step{f', mostly in {site.place}' if site else ''}. "
                f"{saving_text(timing.whole, seconds)}"
            )
            fix = "Look there for work on something that grows at every step: a list, a graph that is kept, or hooks."
            found.append((seconds, Finding(message, fix, None, str(site.place.frame) if site else "")))
    yield from worst(found)


def _own_seconds(stretch: Stretch) -> float:
    """A step's time without waiting for other ranks, and without what one rank often does for all."""
    apart = sum(stretch.phases[phase] for phase in ("communication", "evaluation", "checkpoint", "compile"))
    return stretch.per_step(stretch.seconds - apart)


def _own_time(record: Record, finding: Finding) -> charts.Bars:
    own = {one.worker: 1000 * _own_seconds(one.whole) for one in require_timings(record)}
    return dict(sorted(own.items(), key=lambda item: -item[1])[:8])


_BY_RANK = charts.Measures("A step's own work, ms", _own_time), charts.RunChart.STEP_TIME


@rule(order=306, charts=_BY_RANK, explains={"slow_code", "slow_data_loading"})
def lagging_rank(record: Record) -> Iterator[Finding]:
    """The other ranks wait for one."""
    timings = timed(record)
    if len(timings) < 2:
        return
    slowest = max(timings, key=lambda timing: _own_seconds(timing.whole))
    others = sorted((one for one in timings if one is not slowest), key=lambda one: _own_seconds(one.whole))
    peer = others[len(others) // 2]
    whole = slowest.whole
    for half in ((0, 0.5), (0.5, 1)):
        own = slowest.part(*half)
        if _own_seconds(own) - _own_seconds(peer.part(*half)) < 0.25 * own.per_step(own.seconds):
            return
    usual = {site.key: site.seconds for site in peer.whole.sites}
    phase = max(PHASE_NAMES.keys() - {"communication"}, key=lambda one: whole.phases[one] - peer.whole.phases[one])
    site = max(whole.of("training", phase), key=lambda one: one.seconds - usual.get(one.key, 0), default=None)
    site = culprit(whole, phase) if phase == "data" else site
    seconds = (_own_seconds(whole) - _own_seconds(peer.whole)) * whole.steps
    waiting = statistics.median(one.whole.share("communication") for one in others)
    if waiting >= 0.2 and (severity := severity_of(slowest, seconds, site)):
        rank = slowest.worker.replace("worker_", "rank ")
        yield Finding(
            f"{rank.capitalize()} lags: its own work takes {duration(_own_seconds(whole))} a step, against "
            f"{duration(_own_seconds(peer.whole))} elsewhere. The others wait for it for "
            f"{percent(waiting)} of each step. It loses the time in {PHASE_NAMES[phase]}"
            f"{f', in {site.place}' if site else ''}. {saving_text(whole, seconds)}",
            "Give every rank the same work there. If they have it, look at that rank's machine and device.",
            where=f"{rank}, {site.place.frame}" if site else rank,
            severity=severity,
        )


@rule(order=320, charts=[])
def slow_start(record: Record) -> Iterator[Finding]:
    """Much of the run had gone before its first step."""
    found = []
    for timing in require_timings(record):
        start = timing.start
        site = next((one for one in start.of("training") if one.phase != "communication"), None)
        if site is None or site.seconds * (1 if site.sleeps else timing.calm) < _SLOW_START_SECONDS:
            continue
        total = start.seconds + timing.whole.seconds
        if site.seconds >= LARGE_SHARE * total:
            site = culprit(start, site.phase) or site
            is_own = site.phase in ("script", "data") and not site.activities & _UNAVOIDABLE and not record.is_live
            message = (
                f"The first step ended after {duration(start.seconds)}{on_worker(record, timing)}, which is "
                f"{percent(start.seconds / total)} of the run{' so far' * record.is_live}. "
                f"{duration(site.seconds)} of that went to {site.place}, as long as "
                f"{number(site.seconds / max(timing.whole.per_step(timing.whole.seconds), 1e-6))} steps take."
            )
            fix = "Do that work once, before the job, and load its result."
            found.append(
                (site.seconds, Finding(message, fix, None, str(site.place.frame), "warning" if is_own else "note"))
            )
    yield from worst(found)
