"""What the rules on speed share: when lost time matters, which function is to blame, and the words for both.

Times follow the machine's load. So a fault must take a large share of the step in both halves of the run, and must be
long enough to matter even after allowing for a busy machine. Only a rule that is named can stop a job for these.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from tensortap.trials.analysis.record import Record
from tensortap.trials.profile.timing import PHASE_NAMES, Site, Stretch, Timing, require_timings
from tensortap.trials.rules import charts
from tensortap.trials.rules.builtin import base
from tensortap.trials.rules.finding import Finding, Severity
from tensortap.trials.words import duration, percent

#: What a fault must cost to be a warning: of each step, and of the run so far.
_STEP_SECONDS = 0.012
RUN_SECONDS = 1.0
#: A fault that costs a step less than that is a note once it has cost the run this much.
_NOTE_SECONDS = 60.0
_FEWEST_STEPS = 8
LARGE_SHARE = 0.3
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


def _phases(record: Record, finding: Finding) -> charts.Bars:
    whole = max((one.whole for one in require_timings(record)), key=lambda one: 1 - one.share("communication"))
    shares = sorted(((whole.share(phase), name) for phase, name in PHASE_NAMES.items()), reverse=True)
    return {name: share for share, name in shares if share >= 0.01}


BY_PHASE = charts.Measures("A step's time", _phases, "share"), charts.RunChart.STEP_TIME
rule = partial(base.rule, family=base.SPEED, applies_to="job", charts=BY_PHASE)


def timed(record: Record) -> list[Timing]:
    return [timing for timing in require_timings(record) if timing.whole.steps >= _FEWEST_STEPS]


def lasting_share(timing: Timing, *phases: str) -> float:
    return min(timing.part(0, 0.5).share(*phases), timing.part(0.5, 1).share(*phases))


def severity_of(timing: Timing, seconds: float, site: Site | None) -> Severity | None:
    """How much the loss of these seconds matters. A busy machine does not lengthen a sleep."""
    calm = seconds * (1 if site and site.sleeps else timing.calm)
    if calm >= RUN_SECONDS and timing.whole.per_step(calm) >= _STEP_SECONDS:
        return "warning"
    return "note" if calm >= _NOTE_SECONDS else None


def cost_text(stretch: Stretch, seconds: float) -> str:
    step = duration(stretch.per_step(stretch.seconds))
    return f"{percent(seconds / stretch.seconds)} of each step ({duration(stretch.per_step(seconds))} of {step})"


def saving_text(stretch: Stretch, seconds: float) -> str:
    faster = stretch.seconds / max(stretch.seconds - seconds, stretch.seconds / 100)
    return f"Fixing it would save up to {duration(seconds)} of {duration(stretch.seconds)}: {faster:.1f} times as fast."


def on_worker(record: Record, timing: Timing) -> str:
    return f" on {timing.worker}" * (len(require_timings(record)) > 1)


def culprit(stretch: Stretch, *phases: str) -> Site | None:
    """The hottest function of the phases. If that only waits for other processes or threads, theirs."""
    own = stretch.of("training", *phases)
    inside = own[0].place.inside if own else None
    waits = inside is not None and inside.path.startswith(_WAITING)
    threads = (
        stretch.of("thread") if waits and sum(one.seconds for one in stretch.of("thread")) > own[0].seconds / 2 else []
    )
    others = [*stretch.of("loader") * ("data" in phases), *threads]
    return next(iter(others or own), None)


def worst(findings: Sequence[tuple[float, Finding]]) -> Iterator[Finding]:
    """Ranks mostly have the same fault."""
    if findings:
        yield max(findings, key=lambda found: (found[1].is_problem, found[0]))[1]
