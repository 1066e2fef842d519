"""Leaves out the steps that were sampled only because there was time, so that a run has one verdict."""

from __future__ import annotations

import numpy as np

from tensortap.core.format.events.base import ProbesEvent, ScheduleEvent
from tensortap.core.sampling import is_certain
from tensortap.trials.analysis.stored import events_of
from tensortap.trials.reader.timeline import Ints
from tensortap.trials.reader.trial import TrialReader


class CertainSteps:
    def __init__(self, trial: TrialReader) -> None:
        self._schedule = min(events_of(trial, ScheduleEvent), key=lambda event: event.per_doubling, default=None)
        #: A resumed run's steps are numbered from its checkpoint, and its schedule counts from its own start.
        self._first = min((event.step or 0 for event in events_of(trial, ProbesEvent)), default=0)

    def of(self, found: Ints) -> Ints:
        """All of them, if the trial does not give its schedule, or too few would be left."""
        if (schedule := self._schedule) is None:
            return found
        steps = found - self._first
        is_kept = np.isin(steps, schedule.listed)
        for interval in schedule.intervals:
            is_kept |= steps % interval == 0
        is_kept[~is_kept] = [is_certain(step, schedule.per_doubling) for step in steps[~is_kept].tolist()]
        return found[is_kept] if is_kept.sum() >= min(len(found), 2) else found
