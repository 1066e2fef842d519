"""A part of every step that takes longer than it needs to: the loader, one function, saving or evaluation."""

from __future__ import annotations

from collections.abc import Iterator

from tensortap.core.kinds import Kind
from tensortap.core.modes import ModeKeys
from tensortap.trials.analysis.record import Record
from tensortap.trials.profile.timing import PHASE_NAMES, Site, Timing
from tensortap.trials.rules.builtin.cost import (
    LARGE_SHARE,
    cost_text,
    culprit,
    lasting_share,
    on_worker,
    rule,
    saving_text,
    severity_of,
    timed,
    worst,
)
from tensortap.trials.rules.finding import Finding
from tensortap.trials.words import percent

_MOST_OF_THE_STEP = 0.5
_FRAMEWORKS = ("torch/", "keras/", "tf_keras/", "tensorflow/", "mxnet/")
#: A thread that is at work for this share of the run sets its pace.
_SATURATED = 0.85


@rule(order=312)
def slow_data_loading(record: Record) -> Iterator[Finding]:
    """Training waits for its batches."""
    found = []
    for timing in timed(record):
        whole = timing.whole
        site = culprit(whole, "data")
        seconds = whole.phases["data"]
        if lasting_share(timing, "data") >= LARGE_SHARE:
            what = f"Waiting for data takes {cost_text(whole, seconds)}{on_worker(record, timing)}."
        elif threads := _saturated_threads(timing):
            site = threads[0]
            seconds = min(sum(one.seconds for one in threads), whole.seconds)
            work = cost_text(whole, seconds)
            what = f"The data pipeline sets the pace{on_worker(record, timing)}: it is at work for {work}."
        else:
            continue
        if severity := severity_of(timing, seconds, site):
            total = sum(one.seconds for one in whole.of(site.source, "data")) if site else 0
            blame = f" {percent(site.seconds / total)} of the loading is in {site.place}." if site and total else ""
            where = str(site.place.frame) if site else ""
            message = f"{what}{blame} {saving_text(whole, seconds)}"
            found.append((seconds, Finding(message, _loader_fix(record, timing), None, where, severity)))
    yield from worst(found)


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
    for timing in timed(record):
        whole = timing.whole
        for phase in ("script", "copy", "forward", "backward", "update"):
            site = next(iter(whole.of("training", phase)), None)
            if site is None or not _stands_out(timing, site):
                continue
            blamed = culprit(whole, phase) or site
            if severity := severity_of(timing, site.seconds, blamed):
                # A loop that sleeps between its steps is meant to be slow, and an agent has to act to get its data.
                is_paced = site.sleeps and site.place.frame.function in timing.loop
                is_meant = phase == "script" and (is_paced or _is_agent(record))
                waits = f", waiting for a thread in {blamed.place}" * (blamed is not site)
                message = (
                    f"{cost_text(whole, site.seconds).capitalize()} goes to {site.place}{waits}"
                    f"{on_worker(record, timing)}, as part of {PHASE_NAMES[phase]}. "
                    f"{saving_text(whole, site.seconds)}"
                )
                fix = "Speed it up, run it less often, or move it out of the training loop."
                fix = "Pin the batches' memory, and copy with non_blocking=True." if phase == "copy" else fix
                severity = "note" if is_meant else severity
                found.append((site.seconds, Finding(message, fix, None, str(blamed.place.frame), severity)))
    yield from worst(found)


def _is_agent(record: Record) -> bool:
    """Whether the model is run about as often as it is trained or more, and with no loss."""
    trial = record.trial
    has_loss = any(trial.tensor(info.name).steps(ModeKeys.EVAL) for info in record.of_kind(Kind.LOSS))
    return trial.step_count(ModeKeys.EVAL) > trial.step_count(record.mode) / 2 and not has_loss


def _stands_out(timing: Timing, site: Site) -> bool:
    whole = timing.whole
    halves = timing.part(0, 0.5), timing.part(0.5, 1)
    if not site.place.frames or lasting_share(timing, site.phase) < LARGE_SHARE:
        return False
    if not all(any(one.key == site.key for one in half.sites) for half in halves if half.sites):
        return False
    if site.phase in ("script", "copy"):
        # A script that calls forward() itself, or trains with no autograd, does the model's work in its own code.
        model = whole.phases["backward"] + whole.phases["compute"]
        is_beyond_the_model = site.sleeps or site.place.inside is not None or site.seconds > 2 * model > 0
        return site.seconds >= LARGE_SHARE * whole.seconds and is_beyond_the_model and site.seconds > model / 2
    # Inside the model: one line of the script's own, whose work the backward pass does not mirror.
    inside = site.place.inside
    is_own = site.place.frame.function not in timing.loop and not (inside and inside.path.startswith(_FRAMEWORKS))
    mirror = whole.phases["forward" if site.phase == "backward" else "backward"]
    return is_own and site.line_seconds >= _MOST_OF_THE_STEP * whole.seconds and site.line_seconds > 4 * mirror


@rule(order=316)
def slow_checkpoints(record: Record) -> Iterator[Finding]:
    """Saving takes a large share of the run."""
    yield from _interruptions(record, "checkpoint", LARGE_SHARE, "Save less often, or in the background.")


@rule(order=318)
def slow_evaluation(record: Record) -> Iterator[Finding]:
    """Evaluation takes far longer than the training."""
    yield from _interruptions(record, "evaluation", 0.6, "Evaluate less often, or on a part of the data.")


def _interruptions(record: Record, phase: str, least_share: float, fix: str) -> Iterator[Finding]:
    found = []
    for timing in timed(record):
        whole = timing.whole
        site = culprit(whole, phase)
        seconds = whole.phases[phase]
        trains = {one.place.frame for one in whole.of("training", "compute", "backward")}
        if site and site.place.frame not in trains:  # its line may also set the work up, and trace it
            around = whole.of("training", "script", "compile")
            seconds += sum(one.seconds for one in around if one.place.frame == site.place.frame)
        is_habit = all(timing.part(one / 4, (one + 1) / 4).share(phase) >= least_share / 2 for one in range(4))
        is_large = seconds >= least_share * whole.seconds
        if site and is_habit and is_large and (severity := severity_of(timing, seconds, site)):
            message = (
                f"{PHASE_NAMES[phase].capitalize()}: {cost_text(whole, seconds)}{on_worker(record, timing)}, mostly in "
                f"{site.place}. {saving_text(whole, seconds)}"
            )
            if phase != "evaluation" or "evaluation" in site.activities or not _is_agent(record):
                found.append((seconds, Finding(message, fix, None, str(site.place.frame), severity)))
    yield from worst(found)
