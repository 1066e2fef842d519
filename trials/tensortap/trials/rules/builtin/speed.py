"""Steps that take longer than they need to, and the function to blame.

Times follow the machine's load. So a fault must take a large share of the step in both halves of the run, and must be
long enough to matter even after allowing for a busy machine. Only a rule that is named can stop a job for these.
"""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise

from tensortap.core.kinds import Kind
from tensortap.core.modes import ModeKeys
from tensortap.trials.analysis.record import Record
from tensortap.trials.profile.places import frame_of
from tensortap.trials.profile.summary import recompilations
from tensortap.trials.profile.timing import PHASE_NAMES, Site, Stretch, Timing, require_timings
from tensortap.trials.rules import charts
from tensortap.trials.rules.builtin import base
from tensortap.trials.rules.finding import Finding, Severity
from tensortap.trials.words import duration, number, percent

#: What a fault must cost to be a warning: of each step, and of the run so far.
_STEP_SECONDS = 0.012
_RUN_SECONDS = 1.0
#: A fault that costs a step less than that is a note once it has cost the run this much.
_NOTE_SECONDS = 60.0
_FEWEST_STEPS = 8
_LARGE_SHARE = 0.3
_MOST_OF_THE_STEP = 0.5
_FEWEST_COMPILATIONS = 5
_SLOW_START_SECONDS = 10.0
_UNAVOIDABLE = {"import", "download", "network", "person"}
_FRAMEWORKS = ("torch/", "keras/", "tf_keras/", "tensorflow/", "mxnet/")
_WAITING = (
    "queue",
    "threading",
    "concurrent/",
    "multiprocessing/",
    "keras/",
    "tf_keras/",
    "tensorflow/",
    "mxnet/gluon/data",
)
#: A thread that is at work for this share of the run sets its pace.
_SATURATED = 0.85


def _phases(record: Record, finding: Finding) -> charts.Bars:
    whole = max((one.whole for one in require_timings(record)), key=lambda one: 1 - one.share("communication"))
    shares = sorted(((whole.share(phase), name) for phase, name in PHASE_NAMES.items()), reverse=True)
    return {name: share for share, name in shares if share >= 0.01}


def _own_time(record: Record, finding: Finding) -> charts.Bars:
    own = {one.worker: 1000 * _own_seconds(one.whole) for one in require_timings(record)}
    return dict(sorted(own.items(), key=lambda item: -item[1])[:8])


_BY_PHASE = charts.Measures("A step's time", _phases, "share"), charts.RunChart.STEP_TIME
_BY_RANK = charts.Measures("A step's own work, ms", _own_time), charts.RunChart.STEP_TIME
rule = partial(base.rule, family=base.SPEED, applies_to="job", charts=_BY_PHASE)


def _timed(record: Record) -> list[Timing]:
    return [timing for timing in require_timings(record) if timing.whole.steps >= _FEWEST_STEPS]


def _lasting_share(timing: Timing, *phases: str) -> float:
    return min(timing.part(0, 0.5).share(*phases), timing.part(0.5, 1).share(*phases))


def _severity(timing: Timing, seconds: float, site: Site | None) -> Severity | None:
    """How much the loss of these seconds matters. A busy machine does not lengthen a sleep."""
    calm = seconds * (1 if site and site.sleeps else timing.calm)
    if calm >= _RUN_SECONDS and timing.whole.per_step(calm) >= _STEP_SECONDS:
        return "warning"
    return "note" if calm >= _NOTE_SECONDS else None


def _cost(stretch: Stretch, seconds: float) -> str:
    step = duration(stretch.per_step(stretch.seconds))
    return f"{percent(seconds / stretch.seconds)} of each step ({duration(stretch.per_step(seconds))} of {step})"


def _saving(stretch: Stretch, seconds: float) -> str:
    faster = stretch.seconds / max(stretch.seconds - seconds, stretch.seconds / 100)
    return f"Fixing it would save up to {duration(seconds)} of {duration(stretch.seconds)}: {faster:.1f} times as fast."


def _on(record: Record, timing: Timing) -> str:
    return f" on {timing.worker}" * (len(require_timings(record)) > 1)


def _culprit(stretch: Stretch, *phases: str) -> Site | None:
    """The hottest function of the phases. If that only waits for other processes or threads, theirs."""
    own = stretch.of("training", *phases)
    inside = own[0].place.inside if own else None
    waits = inside is not None and inside.path.startswith(_WAITING)
    threads = (
        stretch.of("thread") if waits and sum(one.seconds for one in stretch.of("thread")) > own[0].seconds / 2 else []
    )
    others = [*stretch.of("loader") * ("data" in phases), *threads]
    return next(iter(others or own), None)


def _worst(findings: Sequence[tuple[float, Finding]]) -> Iterator[Finding]:
    """Ranks mostly have the same fault."""
    if findings:
        yield max(findings, key=lambda found: (found[1].is_problem, found[0]))[1]


@rule(order=312)
def slow_data_loading(record: Record) -> Iterator[Finding]:
    """Training waits for its batches."""
    found = []
    for timing in _timed(record):
        whole = timing.whole
        site = _culprit(whole, "data")
        seconds = whole.phases["data"]
        if _lasting_share(timing, "data") >= _LARGE_SHARE:
            what = f"Waiting for data takes {_cost(whole, seconds)}{_on(record, timing)}."
        elif threads := _saturated_threads(timing):
            site = threads[0]
            seconds = min(sum(one.seconds for one in threads), whole.seconds)
            what = f"The data pipeline sets the pace{_on(record, timing)}: it is at work for {_cost(whole, seconds)}."
        else:
            continue
        if severity := _severity(timing, seconds, site):
            total = sum(one.seconds for one in whole.of(site.source, "data")) if site else 0
            blame = f" {percent(site.seconds / total)} of the loading is in {site.place}." if site and total else ""
            where = str(site.place.frame) if site else ""
            message = f"{what}{blame} {_saving(whole, seconds)}"
            found.append((seconds, Finding(message, _loader_fix(record, timing), None, where, severity)))
    yield from _worst(found)


def _saturated_threads(timing: Timing) -> list[Site]:
    """Under Keras the wait is hidden inside the step, but a loader that never gets to rest is what holds it up."""
    halves = timing.part(0, 0.5), timing.part(0.5, 1)
    is_saturated = all(sum(one.seconds for one in half.of("thread")) >= _SATURATED * half.seconds for half in halves)
    threads = timing.whole.of("thread")
    is_pipeline = any(site.place.frames[-1].function not in ("run", "<module>") for site in threads[:1])
    return threads if is_saturated and is_pipeline and timing.whole.share("compute") >= _MOST_OF_THE_STEP else []


def _loader_fix(record: Record, timing: Timing) -> str:
    general = "Speed that function up, or do its work once and cache the result."
    if not record.is_pytorch or not timing.windows:
        return f"{general} Or load several batches at a time, in parallel."
    if loaders := timing.windows[-1].loaders:
        return f"{general} Or raise num_workers from {loaders}, and set persistent_workers=True."
    return f"{general} Or give the DataLoader num_workers, so that it loads beside the training."


@rule(order=314)
def slow_code(record: Record) -> Iterator[Finding]:
    """Much of each step goes to one function that is not the model's own work."""
    found = []
    for timing in _timed(record):
        whole = timing.whole
        for phase in ("script", "copy", "forward", "backward", "update"):
            site = next(iter(whole.of("training", phase)), None)
            if site is None or not _stands_out(timing, site):
                continue
            blamed = _culprit(whole, phase) or site
            if severity := _severity(timing, site.seconds, blamed):
                # A loop that sleeps between its steps is meant to be slow, and an agent has to act to get its data.
                is_paced = site.sleeps and site.place.frame.function in timing.loop
                is_meant = phase == "script" and (is_paced or _is_agent(record))
                waits = f", waiting for a thread in {blamed.place}" * (blamed is not site)
                message = (
                    f"{_cost(whole, site.seconds).capitalize()} goes to {site.place}{waits}{_on(record, timing)}, as "
                    f"part of {PHASE_NAMES[phase]}. {_saving(whole, site.seconds)}"
                )
                fix = "Speed it up, run it less often, or move it out of the training loop."
                fix = "Pin the batches' memory, and copy with non_blocking=True." if phase == "copy" else fix
                severity = "note" if is_meant else severity
                found.append((site.seconds, Finding(message, fix, None, str(blamed.place.frame), severity)))
    yield from _worst(found)


def _is_agent(record: Record) -> bool:
    """Whether the model is run about as often as it is trained or more, and with no loss."""
    trial = record.trial
    has_loss = any(trial.tensor(info.name).steps(ModeKeys.EVAL) for info in record.of_kind(Kind.LOSS))
    return trial.step_count(ModeKeys.EVAL) > trial.step_count(record.mode) / 2 and not has_loss


def _stands_out(timing: Timing, site: Site) -> bool:
    whole = timing.whole
    halves = timing.part(0, 0.5), timing.part(0.5, 1)
    if not site.place.frames or _lasting_share(timing, site.phase) < _LARGE_SHARE:
        return False
    if not all(any(one.key == site.key for one in half.sites) for half in halves if half.sites):
        return False
    if site.phase in ("script", "copy"):
        # A script that calls forward() itself, or trains with no autograd, does the model's work in its own code.
        model = whole.phases["backward"] + whole.phases["compute"]
        is_beyond_the_model = site.sleeps or site.place.inside is not None or site.seconds > 2 * model > 0
        return site.seconds >= _LARGE_SHARE * whole.seconds and is_beyond_the_model and site.seconds > model / 2
    # Inside the model: one line of the script's own, whose work the backward pass does not mirror.
    inside = site.place.inside
    is_own = site.place.frame.function not in timing.loop and not (inside and inside.path.startswith(_FRAMEWORKS))
    mirror = whole.phases["forward" if site.phase == "backward" else "backward"]
    return is_own and site.line_seconds >= _MOST_OF_THE_STEP * whole.seconds and site.line_seconds > 4 * mirror


@rule(order=316)
def slow_checkpoints(record: Record) -> Iterator[Finding]:
    """Saving takes a large share of the run."""
    yield from _interruptions(record, "checkpoint", _LARGE_SHARE, "Save less often, or in the background.")


@rule(order=318)
def slow_evaluation(record: Record) -> Iterator[Finding]:
    """Evaluation takes far longer than the training."""
    yield from _interruptions(record, "evaluation", 0.6, "Evaluate less often, or on a part of the data.")


def _interruptions(record: Record, phase: str, least_share: float, fix: str) -> Iterator[Finding]:
    found = []
    for timing in _timed(record):
        whole = timing.whole
        site = _culprit(whole, phase)
        seconds = whole.phases[phase]
        is_habit = all(timing.part(one / 4, (one + 1) / 4).share(phase) >= least_share / 2 for one in range(4))
        if site and is_habit and whole.share(phase) >= least_share and (severity := _severity(timing, seconds, site)):
            message = (
                f"{PHASE_NAMES[phase].capitalize()}: {_cost(whole, seconds)}{_on(record, timing)}, mostly in "
                f"{site.place}. {_saving(whole, seconds)}"
            )
            if phase != "evaluation" or "evaluation" in site.activities or not _is_agent(record):
                found.append((seconds, Finding(message, fix, None, str(site.place.frame), severity)))
    yield from _worst(found)


@rule(order=308, explains={"steps_get_slower"})
def recompilation(record: Record) -> Iterator[Finding]:
    """`torch.compile` or `tf.function` compiles the same function again and again."""
    found = []
    for timing in require_timings(record):
        seconds = timing.whole.phases["compile"]
        for event in recompilations(record.trial, timing.worker)[:1]:
            if event.count >= _FEWEST_COMPILATIONS:
                cost = (
                    f" Compiling took {_cost(timing.whole, seconds)}. {_saving(timing.whole, seconds)}"
                    if seconds
                    else ""
                )
                message = (
                    f"{event.compiler} has compiled {frame_of(event.frame)} {event.count} times by step {event.step}"
                    f"{_on(record, timing)}. The last reason: {event.detail}.{cost}"
                )
                fix = "Pass changing numbers as tensors, pad batches to a few shapes, and compile outside the loop."
                severity: Severity = "warning" if timing.whole.share("compile") >= 0.1 or event.count >= 8 else "note"
                found.append((event.count, Finding(message, fix, None, str(frame_of(event.frame)), severity)))
    yield from _worst(found)


@rule(order=310, charts=_BY_PHASE[::-1], explains={"slow_code", "slow_data_loading"})
def steps_get_slower(record: Record) -> Iterator[Finding]:
    """A step takes longer and longer, in one place. A machine that gets busier slows all places alike."""
    found = []
    for timing in _timed(record):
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
        site = _culprit(last, phase)
        seconds = timing.whole.phases[phase] - times[0] * timing.whole.steps
        if seconds * (1 if site and site.sleeps else timing.calm) >= _RUN_SECONDS:
            message = (
                f"Steps get slower{_on(record, timing)}: from {duration(times[0] + rest[0])} in the first quarter of "
                f"the run to {duration(times[-1] + rest[-1])} in the last. {PHASE_NAMES[phase].capitalize()} has grown "
                f"to {percent(last.share(phase))} of the step{f', mostly in {site.place}' if site else ''}. "
                f"{_saving(timing.whole, seconds)}"
            )
            fix = "Look there for work on something that grows at every step: a list, a graph that is kept, or hooks."
            found.append((seconds, Finding(message, fix, None, str(site.place.frame) if site else "")))
    yield from _worst(found)


def _own_seconds(stretch: Stretch) -> float:
    """A step's time without waiting for other ranks, and without what one rank often does for all."""
    apart = sum(stretch.phases[phase] for phase in ("communication", "evaluation", "checkpoint", "compile"))
    return stretch.per_step(stretch.seconds - apart)


@rule(order=306, charts=_BY_RANK, explains={"slow_code", "slow_data_loading"})
def lagging_rank(record: Record) -> Iterator[Finding]:
    """The other ranks wait for one."""
    timings = _timed(record)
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
    site = _culprit(whole, phase) if phase == "data" else site
    seconds = (_own_seconds(whole) - _own_seconds(peer.whole)) * whole.steps
    waiting = statistics.median(one.whole.share("communication") for one in others)
    if waiting >= 0.2 and (severity := _severity(slowest, seconds, site)):
        rank = slowest.worker.replace("worker_", "rank ")
        yield Finding(
            f"{rank.capitalize()} lags: its own work takes {duration(_own_seconds(whole))} a step, against "
            f"{duration(_own_seconds(peer.whole))} elsewhere. The others wait for it for "
            f"{percent(waiting)} of each step. It loses the time in {PHASE_NAMES[phase]}"
            f"{f', in {site.place}' if site else ''}. {_saving(whole, seconds)}",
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
        if site.seconds >= _LARGE_SHARE * total:
            site = _culprit(start, site.phase) or site
            is_own = site.phase in ("script", "data") and not site.activities & _UNAVOIDABLE and not record.is_live
            message = (
                f"The first step ended after {duration(start.seconds)}{_on(record, timing)}, which is "
                f"{percent(start.seconds / total)} of the run{' so far' * record.is_live}. "
                f"{duration(site.seconds)} of that went to {site.place}, as long as "
                f"{number(site.seconds / max(timing.whole.per_step(timing.whole.seconds), 1e-6))} steps take."
            )
            fix = "Do that work once, before the job, and load its result."
            found.append(
                (site.seconds, Finding(message, fix, None, str(site.place.frame), "warning" if is_own else "note"))
            )
    yield from _worst(found)
