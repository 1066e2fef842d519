"""SageMaker's profiler rules on the steps, and the one that runs all profiler rules."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensortap.core.errors import ConfigError, did_you_mean
from tensortap.core.modes import ModeKeys
from tensortap.trials.analysis.record import record_of
from tensortap.trials.analysis.stored import last_sign_of_life, timeline_with_times
from tensortap.trials.analysis.timing import step_seconds
from tensortap.trials.profile.timing import PHASE_NAMES, require_timings
from tensortap.trials.rules.builtin import BUILT_IN_RULES, base
from tensortap.trials.rules.finding import Finding
from tensortap.trials.rules.rule import CannotRun, evaluate
from tensortap.trials.rules.sagemaker import machine
from tensortap.trials.rules.sagemaker.base import BuiltIn
from tensortap.trials.rules.sagemaker.machine import ProfilerBuiltIn
from tensortap.trials.rules.sagemaker.parameters import Count, Mode, Size
from tensortap.trials.rules.sagemaker.run import RuleData
from tensortap.trials.trial import Trial
from tensortap.trials.words import counted, duration, percent

#: A loader with too few processes does no harm while training waits less than this for it.
_HARMLESS_WAIT = 0.1
#: Outliers that cost less than this share of the run, or this many seconds, are the machine's noise.
_NOISE_SHARE = 0.05
_NOISE_SECONDS = 1.0


@dataclass(eq=False)
class Dataloader(ProfilerBuiltIn):
    min_threshold: Size = 70
    max_threshold: Size = 200

    def faults(self, run: RuleData) -> Iterator[Finding]:
        for timing in require_timings(record_of(run.trial)):
            for window in timing.windows[1:][-1:]:
                share = 100 * window.loaders / max(window.cores, 1)
                waiting = timing.whole.share("data")
                is_too_few = share < self.min_threshold and waiting >= _HARMLESS_WAIT
                if (is_too_few and timing.whole.phases["data"] >= _NOISE_SECONDS) or share > self.max_threshold:
                    yield Finding(
                        f"The data loader of {timing.worker} has {counted(window.loaders, 'worker')} for "
                        f"{counted(window.cores, 'core')}, and training waits for it {percent(waiting)} of the time.",
                        f"{'Raise' if is_too_few else 'Lower'} num_workers.",
                        where=timing.worker,
                    )


@dataclass(eq=False)
class MaxInitializationTime(ProfilerBuiltIn):
    threshold: Size = 20

    def faults(self, run: RuleData) -> Iterator[Finding]:
        times = timeline_with_times(run.trial)[1]
        first = times.min() if len(times) else time.time() if run.is_live else last_sign_of_life(run.trial)
        if (seconds := first - run.trial.metadata.get("time", first)) > 60 * self.threshold:
            yield Finding(
                f"No step had ended after {duration(seconds)}, over the threshold of {self.threshold:g} minutes.",
                "`tensortap profile` shows where the start went. Do that work once, before the job.",
                0,
            )


@dataclass(eq=False)
class StepOutlier(ProfilerBuiltIn):
    stddev: Size = 3
    mode: Mode = ModeKeys.GLOBAL
    n_outliers: Count = 10

    def faults(self, run: RuleData) -> Iterator[Finding]:
        modes = (run.mode, ModeKeys.EVAL) if self.mode is ModeKeys.GLOBAL else (self.mode,)
        every = {mode: step_seconds(run.trial, mode) for mode in modes}
        timed = {mode: (steps, seconds) for mode, (steps, seconds) in every.items() if len(steps) > self.n_outliers}
        if not timed and not run.is_live:
            raise CannotRun(f"The trial has no more than n_outliers ({self.n_outliers}) timed steps.")
        for mode, (steps, seconds) in timed.items():
            is_outlier = seconds > seconds.mean() + self.stddev * seconds.std()
            usual = float(np.median(seconds))
            lost = (seconds[is_outlier] - usual).sum()
            if is_outlier.sum() > self.n_outliers and lost > max(_NOISE_SECONDS, _NOISE_SHARE * seconds.sum()):
                yield Finding(
                    f"{counted(int(is_outlier.sum()), f'{mode.name} step')} took up to {duration(seconds.max())}, "
                    f"where the usual one takes {duration(usual)}. They cost {duration(lost)}.",
                    "`tensortap profile --trace` shows what they did.",
                    int(steps[is_outlier][0]) if mode is run.mode else None,
                )


@dataclass(eq=False)
class OverallFrameworkMetrics(ProfilerBuiltIn):
    def faults(self, run: RuleData) -> Iterator[Finding]:
        whole = require_timings(record_of(run.trial))[0].whole
        shares = [f"{name} {percent(whole.share(phase))}" for phase, name in PHASE_NAMES.items() if whole.phases[phase]]
        yield Finding(f"A step's time: {', '.join(shares)}.", severity="note")


_PARTS: tuple[type[BuiltIn], ...] = (
    machine.BatchSize,
    machine.CPUBottleneck,
    Dataloader,
    machine.GPUMemoryIncrease,
    machine.IOBottleneck,
    machine.LoadBalancing,
    machine.LowGPUUtilization,
    MaxInitializationTime,
    OverallFrameworkMetrics,
    machine.OverallSystemUsage,
    StepOutlier,
)


@dataclass(eq=False)
class ProfilerReport(ProfilerBuiltIn):
    """The diagnosis of time and memory, and then the other profiler rules. Those that need a GPU may be passed over."""

    parts: Sequence[BuiltIn] = ()

    @classmethod
    def configured(cls, given: Mapping[str, Any]) -> ProfilerReport:
        """A parameter is named `Rule_parameter`, in any case."""
        by_rule: dict[str, dict[str, Any]] = {part.__name__.lower(): {} for part in _PARTS}
        for key, value in given.items():
            rule, _, name = key.lower().partition("_")
            if rule in by_rule and name:
                by_rule[rule][name] = value
            elif key != "opt_out_telemetry":  # there is none
                hint = did_you_mean(key.partition("_")[0], [part.__name__ for part in _PARTS])
                raise ConfigError(f"ProfilerReport has no parameter {key!r}.{hint} Write it as BatchSize_patience.")
        return cls(parts=[part.configured(by_rule[part.__name__.lower()]) for part in _PARTS])

    def check(self, trial: Trial) -> list[Finding]:  # type: ignore[override]
        require_timings(record_of(trial.with_health_record()))
        ours = [rule for rule in BUILT_IN_RULES if rule.family == base.SPEED]
        return [finding for part in (*ours, *self.parts) for finding in evaluate(part, trial).findings]


PROFILER_RULES: tuple[type[BuiltIn], ...] = (*_PARTS, ProfilerReport)
