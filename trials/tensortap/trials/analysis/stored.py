"""What a trial stores beyond its public API. Rules, plots, exports, the report and diff get it only from here."""

from __future__ import annotations

import re
from typing import Any

from numpy.typing import NDArray

from tensortap.core.format.events.base import AnyEvent, from_stored
from tensortap.core.format.segment import Column
from tensortap.core.format.usage import USAGE
from tensortap.core.kinds import Kind, TensorInfo
from tensortap.core.modes import ModeKeys
from tensortap.core.statistics import Fields, Floats
from tensortap.core.stores import Store
from tensortap.trials.reader.records import Records, has_shape
from tensortap.trials.reader.snapshot import Snapshot, Wanted, WorkerState
from tensortap.trials.reader.tensor import TensorReader
from tensortap.trials.reader.timeline import Ints, Timeline
from tensortap.trials.reader.trial import TrialReader
from tensortap.trials.reader.view import View


def events_of(trial: TrialReader, kind: type[AnyEvent]) -> list[AnyEvent]:
    return [from_stored(kind, stored) for stored in trial.events(kind.type)]


def event_count(trial: TrialReader) -> int:
    return trial._index.read(
        lambda view: sum(len(worker.contents.events) for worker in view.loaded) if isinstance(view, View) else 0
    )


def timeline_of(trial: TrialReader) -> Timeline:
    return trial._index.read(lambda view: view.timeline)


def timeline_with_times(trial: TrialReader) -> tuple[Timeline, Floats]:
    """The saved steps, and the time at which each was saved."""
    return trial._index.read(lambda view: (view.timeline, view.times()))


def next_saved_step(trial: TrialReader, step: int) -> int:
    """The first global step from `step` on that was saved or, while the job runs, may still be."""

    def find(view: Snapshot) -> int:
        saved = view.timeline.global_steps
        ahead = saved[saved.searchsorted(step) :]
        first = int(ahead[0]) if len(ahead) else view.step_count(ModeKeys.GLOBAL)
        return step if view.is_running else max(step, first)

    return trial._index.read(find)


def last_sign_of_life(trial: TrialReader) -> float:
    return trial._index.read(lambda view: view.last_sign_of_life())


def usage_of(trial: TrialReader, worker: str, column: Column = USAGE) -> Fields:
    """The CPU time and memory that a worker used. Empty if they were not recorded."""
    return trial._index.read(lambda view: view.usage(worker, column))


def worker_states(trial: TrialReader) -> list[WorkerState]:
    """Whether each worker is alive, how it ended, and the stacks that it has dumped."""
    return trial._index.read(lambda view: view.worker_states())


def rule_results(trial: TrialReader) -> list[dict[str, Any]]:
    """What the job's own rules found while it ran."""
    return trial._index.read(lambda view: view.rule_results())


def follows_latest_attempt(trial: TrialReader) -> bool:
    return trial._index.asked_attempt == -1


def store_of(trial: TrialReader) -> Store:
    return trial._index.store


def require_worker(trial: TrialReader, worker: str) -> None:
    trial._index.read(lambda view: view.sources("", worker))


def workers_with(trial: TrialReader, name: str) -> list[str]:
    return trial._index.read(lambda view: view.holders(name))


def tensors_of_worker(trial: TrialReader, worker: str) -> dict[str, TensorInfo]:
    """The tensors that a worker saved, in the order in which they were first written."""
    return trial._index.read(
        lambda view: {
            name: listed.info
            for name, listed in view.catalogue.items()
            if listed.info.kind is not Kind.INCIDENT and worker in view.holders(name)
        }
    )


def columns_of(trial: TrialReader, name: str) -> list[Column]:
    return trial._index.read(lambda view: view.columns(name))


def records_of(
    trial: TrialReader, name: str, worker: str, mode: ModeKeys, wanted: Wanted
) -> list[tuple[Records, Ints, NDArray[Any]]]:
    """A worker's records of a tensor, each with its steps in that mode and their rows."""
    return trial._index.read(
        lambda view: [(one, *view.timeline.select(one.keys, mode)) for one in view.records(name, worker, wanted)]
    )


def fields_over(tensor: TensorReader, statistic: str, mode: ModeKeys, worker: str | None) -> list[tuple[Ints, Fields]]:
    """Runs of steps, each with the fields from which the statistic is computed."""
    return tensor._fields_over(statistic, mode, worker)


def recorded_steps(tensor: TensorReader, mode: ModeKeys) -> Ints:
    """The steps at which the tensor was saved in any form."""
    return tensor._steps(mode, show_incomplete_steps=True, values_only=False)


def with_health_record(tensor: TensorReader) -> TensorReader:
    """The same tensor, with the steps that only the health record has."""
    return TensorReader(tensor.name, tensor._index.with_health_record())


def training_mode(trial: TrialReader) -> ModeKeys:
    """The mode of the training steps. A script with an explicit hook may set no mode, or only EVAL."""
    if trial.step_count(ModeKeys.TRAIN):
        return ModeKeys.TRAIN
    only_evaluates = trial.modes() and ModeKeys.GLOBAL not in timeline_of(trial).modes()
    return ModeKeys.TRAIN if only_evaluates else ModeKeys.GLOBAL


def first_shape(tensor: TensorReader, mode: ModeKeys) -> tuple[int, ...] | None:
    """The shape at the first saved step. Empty if the mode has none, and None if smdebug saved no shape."""

    def shape(view: Snapshot) -> tuple[int, ...] | None:
        is_there = any(map(has_shape, view.columns(tensor.name)))
        if parts := tensor._over(view, mode, None, has_shape, "shape") if is_there else []:
            return min(parts, key=lambda part: part[1][0])[0].shape(0)
        return None if len(recorded_steps(tensor, mode)) else ()

    return tensor._index.read(shape)


def is_named_like_a_matrix(info: TensorInfo) -> bool:
    """Guesses from the name, for a parameter or a gradient whose shape is not known."""
    return not re.search("bias|beta|gamma", info.name, re.IGNORECASE) and info.layer_type != "Norm"


def layer_of(info: TensorInfo) -> str:
    return info.layer or info.model or info.name
