"""The profiler's work at the end of each training step, on the thread that ends it."""

from __future__ import annotations

import math
import time

from tensortap.core import machine
from tensortap.core.format.events.profile import RecompileEvent
from tensortap.core.format.usage import DEVICE_PHASES, PHASES, STEP_MEMORY
from tensortap.core.stacks import Frame
from tensortap.injector.profiling.clock import Clock
from tensortap.injector.profiling.detailed import DetailedSteps
from tensortap.injector.profiling.frames import current_frames, outwards
from tensortap.injector.profiling.framework import Framework
from tensortap.injector.profiling.loaders import Loaders
from tensortap.injector.profiling.memory import Memory
from tensortap.injector.recording.recorder import Recorder

#: Records lie this share of the run so far apart, so that their number grows with its logarithm.
_SPACING = 1 / 128
_MEMORY_SECONDS = 0.025
_FIRST_STEPS = 32
#: What the latest step adds to the usual step's length.
_WEIGHT = 0.1
_FIRST_COMPILATIONS = 8


class StepEnds:
    """One attempt's records of phases and memory.

    Attributes:
        count: The steps that have ended.
        usual: The seconds of a usual step, of late. NaN before the second.
    """

    def __init__(self, recorder: Recorder, clock: Clock, loaders: Loaders) -> None:
        self.count = 0
        self.usual = math.nan
        self.is_on_device = False
        self.memory = Memory()
        self.detailed = DetailedSteps(recorder)
        self._recorder = recorder
        self._clock = clock
        self._loaders = loaders
        self._framework = Framework()
        self._ended = self._began = clock.since
        self._totals = clock.seconds
        self._recorded = 0
        self._memory_due = self._memory_recorded = 0.0
        self._compilations: dict[Frame, int] = {}
        self._at_first_step: dict[Frame, int] = {}

    def end(self, framework: Framework) -> None:
        self._framework = framework
        clock = self._clock
        clock.switch(clock.phase)
        now = clock.since
        seconds = now - self._ended
        self._ended = now
        self._totals = clock.seconds.copy()
        self.count += 1
        if self.count > 2:
            self.usual += _WEIGHT * (min(seconds, 10 * self.usual) - self.usual)  # an evaluation changes it little
        elif self.count == 2:
            self.usual = seconds
        if self.is_on_device:
            self._recorder.guard("the device's times", clock.time_device, self._framework)
        if self.count - self._recorded >= self.count * _SPACING:
            self._record_phases()
        if now >= self._memory_due or self.count <= _FIRST_STEPS:
            self._memory_due = now + _MEMORY_SECONDS * (8 if self.is_on_device else 1)
            self._recorder.guard("the search for leaks", self._check_memory)
            self._recorder.guard("recompilations", self._note_compilations)
        if self.detailed.is_wanted:
            self._recorder.guard("the framework's profile", self.detailed.on_step, self.count, self._framework)

    def finish(self) -> None:
        """Records the last step, and then all that followed it."""
        if self.count > self._recorded:
            self._record_phases()
        self._clock.switch(self._clock.phase)
        self._recorder.add_row(PHASES, self.count, [time.time(), *self._clock.seconds])
        self._note_compilations(is_last=True)
        self.detailed.finish()

    def _record_phases(self) -> None:
        clock = self._clock
        self._recorded = self.count
        ended_at = time.time() - (time.perf_counter() - self._ended)
        self._recorder.add_row(PHASES, self.count, [ended_at, *self._totals])
        if clock.device_steps:
            self._recorder.add_row(DEVICE_PHASES, self.count, [clock.device_steps, *clock.device_seconds])

    def _check_memory(self) -> None:
        self.is_on_device = self._framework.is_on_device()
        host = machine.resident_bytes()
        device = self._framework.device_bytes()
        is_due = self.memory.is_search_due(self.count, host, device)
        if is_due or self._ended - self._memory_recorded >= (self._ended - self._began) * _SPACING:
            self._memory_recorded = self._ended
            row = [time.time(), host, device, self._loaders.memory()]
            self._recorder.add_row(STEP_MEMORY, self.count, row)
        if is_due:
            frames = outwards(current_frames().get(self._clock.thread or 0))
            self._recorder.report(self.memory.search(frames, self._framework))
            self._recorder.flush(upload=False)  # the kernel kills a process without warning

    def _note_compilations(self, is_last: bool = False) -> None:
        """What was compiled before the first step ended counts as once: it may be of earlier attempts."""
        for compiler, code, times, reason in self._framework.compiled():
            frame = Frame(code.co_filename, code.co_firstlineno, code.co_name)
            if self.count <= 1:
                self._at_first_step[frame] = max(times, self._at_first_step.get(frame, 1))
            count = times - self._at_first_step.get(frame, 1) + 1
            noted = self._compilations.get(frame, 1)
            if count > noted and (is_last or count <= _FIRST_COMPILATIONS or count >= 2 * noted):
                self._compilations[frame] = count
                event = RecompileEvent(compiler=compiler, frame=frame.shortened(), count=count, detail=reason[:300])
                self._recorder.report(event)
