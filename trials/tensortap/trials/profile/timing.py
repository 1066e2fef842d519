"""A worker's time by phase and by function: timed phases, divided further by the samples of its stacks."""

from __future__ import annotations

import math
import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tensortap.core.format.events.profile import StackSamplesEvent
from tensortap.core.format.usage import DEVICE_PHASES, MACHINE, PHASES, TIMED_PHASES
from tensortap.core.statistics import Fields, Floats
from tensortap.trials.analysis.record import CannotRun, Record
from tensortap.trials.analysis.stored import events_of, usage_of
from tensortap.trials.profile.places import Place
from tensortap.trials.reader.trial import TrialReader

#: In the order of a step.
PHASE_NAMES = {
    "data": "waiting for data",
    "copy": "copying to the device",
    "forward": "forward",
    "backward": "backward",
    "compute": "the framework's step",
    "communication": "communication",
    "update": "update",
    "evaluation": "evaluation",
    "checkpoint": "checkpoints",
    "compile": "compilation",
    "device_wait": "waiting for the device",
    "script": "the script's own code",
    "tensortap": "tensortap",
}
_PHASES = list(PHASE_NAMES)
_EVALUATION = TIMED_PHASES.index("evaluation")
#: Threads that wait for a core hold up those that work with them, so the delay is several times their wait.
_DELAY_PER_STARVED_SECOND = 3
_timings: weakref.WeakKeyDictionary[Record, list[Timing]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Site:
    """A function at which samples found a thread, with its hottest line.

    Attributes:
        source: `training` for the thread that trains, `thread` for another, `loader` for a loader's process.
        line: For a function that holds the training loop, and so does many things, its one line. Otherwise 0.
        line_seconds: Those of the `seconds` that were at the hottest line. `activities` are that line's.
    """

    source: str
    phase: str
    place: Place
    seconds: float
    line_seconds: float
    activities: frozenset[str]
    line: int

    @property
    def sleeps(self) -> bool:
        return "sleep" in self.activities

    @property
    def key(self) -> tuple[object, ...]:
        return self.source, self.phase, self.place.frame.path, self.place.frame.function, self.line


@dataclass(frozen=True)
class Stretch:
    """The time of some steps. `sites` has the hottest first."""

    steps: int
    phases: dict[str, float]
    sites: list[Site]

    @property
    def seconds(self) -> float:
        return sum(self.phases.values())

    def share(self, *phases: str) -> float:
        return sum(self.phases[phase] for phase in phases) / self.seconds if self.seconds else 0.0

    def per_step(self, seconds: float) -> float:
        return seconds / self.steps if self.steps else math.nan

    def of(self, source: str, *phases: str) -> list[Site]:
        return [site for site in self.sites if site.source == source and (site.phase in phases or not phases)]


class Timing:
    """One worker's time.

    Attributes:
        steps, times: The steps that had ended at each record, and when. The first record ends the first step.
        seconds: A row for each record and a column for each of `PHASE_NAMES`: the time since the record before.
    """

    def __init__(self, trial: TrialReader, worker: str, windows: Sequence[StackSamplesEvent]) -> None:
        self.worker = worker
        self.windows = windows
        self.loop = set(windows[-1].loop) if windows else set()
        self._trial = trial
        rows = usage_of(trial, worker, PHASES)
        is_step = np.diff(rows.get("step", []), prepend=0) > 0
        self.steps = rows.get("step", np.empty(0))[is_step].astype(np.int64)
        self.times = rows.get("time", np.empty(0))[is_step]
        totals = _table(rows)
        timed = np.diff(totals[is_step], axis=0, prepend=0).clip(0)
        self.after_last_step = float(totals[-1].sum() - timed.sum()) if len(timed) else 0.0
        device = usage_of(trial, worker, DEVICE_PHASES)
        self.is_timed_on_device = bool(device)
        if device:
            timed[1:] = self._by_device(timed[1:], device)
        self.seconds = timed @ _division(())
        for window in windows:
            within = (self.steps > window.step) & (self.steps <= window.until)
            self.seconds[within] = timed[within] @ _division([window], self.is_timed_on_device)

    def __bool__(self) -> bool:
        return bool(len(self.steps))

    @cached_property
    def start(self) -> Stretch:
        """From the framework's import to the end of the first step."""
        return self._stretch(self.seconds[0], int(self.steps[0]), [(one, 1.0) for one in self.windows[:1]])

    @cached_property
    def whole(self) -> Stretch:
        """All steps but the first."""
        return self.part(0, 1)

    def part(self, begin: float, end: float) -> Stretch:
        """A part of `whole`, from one share of its steps to another."""
        first, stop = (self.step_at(share) for share in (begin, end))
        overlap = (np.minimum(self.steps[1:], stop) - np.maximum(self.steps[:-1], first)).clip(0) / np.diff(self.steps)
        weights = [
            (one, (min(one.until, stop) - max(one.step, first)) / (one.until - one.step))
            for one in self.windows[1:]
            if first < one.until > one.step < stop
        ]
        return self._stretch(overlap @ self.seconds[1:], stop - first, weights)

    def step_at(self, share: float) -> int:
        return round(float(self.steps[0] + share * (self.steps[-1] - self.steps[0])))

    @cached_property
    def calm(self) -> float:
        """About what share of a time would remain if nothing else had wanted the cores."""
        rows = usage_of(self._trial, self.worker, MACHINE)
        seconds = rows["time"][-1] - rows["time"][0] if rows else 0
        starved = np.nansum(np.diff(rows["starved"]).clip(0)) / seconds if seconds > 0 else 0.0
        return float(1 / (1 + _DELAY_PER_STARVED_SECOND * starved))

    def _by_device(self, timed: Floats, device: Fields) -> Floats:
        """Divides the time outside evaluation as the device's clock did, since the host runs ahead of the device."""
        totals = _table(device)
        edges = np.linspace(0, len(totals), min(len(totals), 16) + 1).astype(int)[1:] - 1
        parts = np.diff(totals[edges], axis=0, prepend=0).clip(1e-12)
        shares = (parts / parts.sum(1, keepdims=True))[np.searchsorted(device["step"][edges][:-1], self.steps[1:])]
        divided: Floats = shares * (timed.sum(1) - timed[:, _EVALUATION])[:, None]
        divided[:, _EVALUATION] = timed[:, _EVALUATION]
        return divided

    def _stretch(self, seconds: Floats, steps: int, windows: Sequence[tuple[StackSamplesEvent, float]]) -> Stretch:
        phases = dict(zip(_PHASES, map(float, seconds), strict=True))
        sampled: Counter[str] = Counter()
        for window, weight in windows:
            for shown in window.seconds.values():
                sampled.update({phase: weight * one for phase, one in shown.items()})
        lines: dict[tuple[object, ...], list[Site]] = {}
        for window, weight in windows:
            for stored in window.sites:
                source, phase = str(stored["source"]), str(stored["phase"])
                scale = phases.get(phase, 0) / (sampled[phase] or math.inf) if source == "training" else 1
                place = Place.of(stored["frames"], stored["inside"])
                line = place.frame.line if place.frame.function in self.loop else 0
                length = weight * scale * stored["seconds"]
                site = Site(source, phase, place, length, length, frozenset(stored["activities"]), line)
                lines.setdefault(site.key, []).append(site)
        return Stretch(steps, phases, sorted(map(_joined, lines.values()), key=lambda site: -site.seconds))


def _joined(sites: Sequence[Site]) -> Site:
    by_line: dict[int, float] = {}
    for site in sites:
        by_line[site.place.frame.line] = by_line.get(site.place.frame.line, 0) + site.seconds
    top = max(sites, key=lambda site: (by_line[site.place.frame.line], site.seconds))
    return replace(top, seconds=sum(by_line.values()), line_seconds=by_line[top.place.frame.line])


def _table(rows: Fields) -> Floats:
    return np.stack([rows.get(phase, np.empty(0)) for phase in TIMED_PHASES], axis=1)


def _division(windows: Iterable[StackSamplesEvent], is_timed_on_device: bool = False) -> Floats:
    """The shares in which each timed phase goes to each phase. A device's clock shows no wait for the device."""
    shares = np.zeros((len(TIMED_PHASES), len(_PHASES)))
    for row, timed in enumerate(TIMED_PHASES):
        for window in windows:
            for phase, seconds in window.seconds.get(timed, {}).items():
                if phase in _PHASES and not (phase == "device_wait" and is_timed_on_device):
                    shares[row, _PHASES.index(phase)] += seconds
        shares[row, _PHASES.index(timed)] += not shares[row].sum() > 0
    divided: Floats = shares / shares.sum(1, keepdims=True)
    return divided


def timings_of(trial: TrialReader) -> list[Timing]:
    """Those of the workers that have timed a step."""
    windows = events_of(trial, StackSamplesEvent)
    timings = (Timing(trial, name, [one for one in windows if one.worker == name]) for name in trial.workers())
    return list(filter(None, timings))


def why_no_profile(trial: TrialReader) -> str:
    options = trial.metadata.get("options", {})
    if options.get("profile") is False:
        return "The config has turned the profile off. Set profile to true."
    if "profile" not in options and trial.step_count():
        return "The trial was recorded by smdebug or an older tensortap, which kept no profile."
    if trial.events("probes") or not trial.step_count():
        return "No training step has been timed."
    return "An explicit hook keeps no profile. Run the script with no hook."


def require_timings(record: Record) -> list[Timing]:
    """The same as `timings_of`, read once for all rules."""
    if record not in _timings:
        _timings[record] = timings_of(record.trial)
    if not _timings[record]:
        raise CannotRun(why_no_profile(record.trial))
    return _timings[record]
