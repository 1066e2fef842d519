"""How long a run's steps took."""

from __future__ import annotations

import numpy as np

from tensortap.core.modes import ModeKeys
from tensortap.trials.analysis.stored import timeline_with_times
from tensortap.trials.analysis.tensor_series import Series
from tensortap.trials.reader.trial import TrialReader


def step_seconds(trial: TrialReader, mode: ModeKeys) -> Series:
    """The seconds per step between each two saved steps, at the later one. Spans with an evaluation are left out."""
    timeline, times = timeline_with_times(trial)
    steps, rows = timeline.select(timeline.keys, mode)
    apart = np.diff(steps)
    seconds = np.diff(times[rows])
    is_known = np.isfinite(seconds) & (seconds >= 0)
    is_alone = is_known & (np.diff(timeline.globals[rows]) == apart)
    return Series(steps[1:], seconds / apart).where(is_alone)
