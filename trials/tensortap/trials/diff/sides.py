"""The two things that are compared: a worker of one trial, and a worker of the same or another."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tensortap.core.errors import ConfigError
from tensortap.core.format.segment import Column
from tensortap.core.kinds import TensorInfo
from tensortap.core.modes import ModeKeys
from tensortap.trials.analysis.stored import columns_of, require_worker, tensors_of_worker, timeline_of, training_mode
from tensortap.trials.logged import is_logged
from tensortap.trials.reader.timeline import Ints
from tensortap.trials.trial import Trial


@dataclass(frozen=True)
class Side:
    trial: Trial
    worker: str

    @cached_property
    def tensors(self) -> dict[str, TensorInfo]:
        """What the script logs is left out. It has times and speeds, which differ between any two runs."""
        tensors = tensors_of_worker(self.trial, self.worker)
        return {name: info for name, info in tensors.items() if not is_logged(info)}

    @cached_property
    def training(self) -> ModeKeys:
        return training_mode(self.trial)

    def own_mode(self, mode: ModeKeys) -> ModeKeys:
        return self.training if mode is ModeKeys.TRAIN else mode

    def columns(self, name: str) -> list[Column]:
        return columns_of(self.trial, name)

    def steps(self, mode: ModeKeys) -> tuple[Ints, Ints]:
        """The saved steps of a mode, and their global numbers."""
        timeline = timeline_of(self.trial)
        steps, rows = timeline.select(timeline.keys, self.own_mode(mode))
        return steps, timeline.globals[rows]

    def train_step_before(self, step: int, mode: ModeKeys) -> int:
        steps, numbers = self.steps(ModeKeys.TRAIN)
        return int(steps[numbers < self.trial.global_step(mode, step)].max(initial=0))


def shared_steps(a: Side, b: Side, mode: ModeKeys) -> Ints:
    """Two steps of evaluation are the same step only if as much training came before each."""
    ours, our_numbers = a.steps(mode)
    theirs, their_numbers = b.steps(mode)
    steps, here, there = np.intersect1d(ours, theirs, assume_unique=True, return_indices=True)
    shared: Ints = steps if mode is ModeKeys.TRAIN else steps[our_numbers[here] == their_numbers[there]]
    return shared


def are_replicas(a: Side, b: Side) -> bool:
    """Whether they are two workers of one run."""
    one_run = a.trial is b.trial or (a.trial.path, a.trial.metadata) == (b.trial.path, b.trial.metadata)
    return one_run and a.worker != b.worker


def pair_workers(
    a: Trial, b: Trial | None, worker_a: str | int | None, worker_b: str | int | None
) -> list[tuple[Side, Side]]:
    """Two trials go worker by worker, and one alone has a worker set against each of its others."""
    ours = _chosen(a, worker_a)
    theirs = _chosen(b or a, worker_b)
    if b is None:
        first = next((one for one in ours if [one] != theirs), None)
        if first is None or not (others := [other for other in theirs if other != first]):
            raise ConfigError(
                f"Name a second trial, or two workers of this one. {a.path} has {a.workers()}; "
                "to record every worker, set include_workers to 'all' in the config."
            )
        side = Side(a, first)
        return [(side, Side(a, other)) for other in others]
    pairs = [(one, one) for one in ours if one in theirs] or list(zip(ours[:1], theirs[:1], strict=False))
    return [(Side(a, one), Side(b, other)) for one, other in pairs]


def _chosen(trial: Trial, worker: str | int | None) -> list[str]:
    """A number stands for the worker of that rank."""
    workers = trial.workers()
    if worker is None:
        return workers or [""]
    name = f"worker_{worker}" if str(worker).isdecimal() and worker not in workers else str(worker)
    require_worker(trial, name)
    return [name]
