"""Runs the framework's own profiler for the range of steps, or of time, that the config asks for."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

from tensortap.injector.profiling.framework import Framework
from tensortap.injector.recording.recorder import Recorder

_WHAT = "The framework's profile"


class DetailedSteps:
    """A range begins at the end of a step, so step 0 cannot be in it."""

    def __init__(self, recorder: Recorder) -> None:
        options = recorder.options
        self._recorder = recorder
        self._is_timed = options.profile_start_time is not None or options.profile_seconds is not None
        self.is_wanted = self._is_timed or options.profile_start_step is not None or options.profile_steps is not None
        self._stop: Callable[[], None] | None = None
        self._until = math.inf, math.inf

    def on_step(self, steps: int, framework: Framework) -> None:
        """`steps` have ended."""
        options = self._recorder.options
        now = time.time()
        if self._stop is not None:
            if steps >= self._until[0] or now >= self._until[1]:
                self.finish()
        elif steps >= (options.profile_start_step or 0) and now >= (options.profile_start_time or 0):
            seconds = options.profile_seconds
            self._until = (math.inf, now + seconds) if seconds else (steps + (options.profile_steps or 1), math.inf)
            self._stop = framework.start_own_profiler(self._recorder.output().profile_path)
            if self._stop is None:
                self._recorder.gap(_WHAT, "The script was using that profiler itself, or the framework has none.")
                self.is_wanted = False

    def finish(self) -> None:
        stop = self._stop
        self._stop = None
        if stop is not None:
            stop()
        elif self.is_wanted:
            self._recorder.gap(_WHAT, "The run ended before the range that was to be profiled.")
        self.is_wanted = False
