"""A session's profiler: a thread that samples stacks and watches for stalls, from the framework's import on."""

from __future__ import annotations

import _thread
import functools
import itertools
import os
import sys
import threading
import time
import traceback
import weakref
from contextlib import ExitStack, suppress
from typing import Any

from tensortap.core import machine, pulse
from tensortap.core.format.events.profile import LastStackEvent, StackSamplesEvent
from tensortap.core.format.usage import TIMED_PHASES
from tensortap.core.stacks import Frame, Summary, summarize
from tensortap.injector.profiling.clock import Clock
from tensortap.injector.profiling.dumps import StackDumps
from tensortap.injector.profiling.frames import stack_of
from tensortap.injector.profiling.framework import Framework
from tensortap.injector.profiling.gil import Pacer, hide_interval
from tensortap.injector.profiling.loaders import Loaders, report_to
from tensortap.injector.profiling.memory import is_out_of_memory
from tensortap.injector.profiling.sampler import Sampler, leave_signals_to_others, pause
from tensortap.injector.profiling.samples import Samples, phase_of
from tensortap.injector.profiling.stalls import Stalls
from tensortap.injector.profiling.steps import StepEnds
from tensortap.injector.recording.recorder import Recorder
from tensortap.injector.session import Session
from tensortap.injector.sigterm import dying_at_once

_PART = "the profile"
#: Samples are written after this share of the run so far, so that their number grows with its logarithm.
_SPACING = 1 / 10
_SHORTEST_WINDOW = 1.0
#: How often the pulse is given, as a share of the time that makes a hang.
_PULSE_SHARE = 1 / 10
_MOST_OTHERS = 8
_LOCK_SECONDS = 2.0


class Profiler:
    """Adapters get it from `of`, switch its `clock`, and set `framework` when theirs is the one at work."""

    def __init__(self, session: Session, undo: ExitStack) -> None:
        self.clock = Clock()
        self.framework = Framework()
        self.loaders = Loaders()
        self.is_on = session.config.options.profile
        self._session = weakref.proxy(session)
        self._token = session.destination.token
        self._hang_seconds = session.config.options.hang_seconds
        self._sampler = Sampler()
        self._recorder: Recorder | None = None
        self._steps: StepEnds | None = None
        self._lock = threading.RLock()
        self._stopping: Any = None
        self._stalled = ExitStack()
        self._begin_attempt()
        if self.is_on:
            self._dumps = StackDumps(undo)
            hide_interval(undo)
            session.on_recorder.append(self._adopt)
            undo.callback(session.on_recorder.remove, self._adopt)
            undo.callback(self.stop)
            self._start()
            if session.current is not None:
                self._adopt(session.current)

    @classmethod
    def of(cls, session: Session, undo: ExitStack) -> Profiler:
        if session not in _profilers:
            _profilers[session] = cls(session, undo)
            undo.callback(_profilers.pop, session)
        return _profilers[session]

    def expect_loaders(self, count: int) -> None:
        if self.is_on:
            self.loaders.listen(self._token, count)

    def become_loader(self, parent: int, while_in: str) -> None:
        """This process loads data for `parent`, whenever a function named `while_in` runs."""
        if self.is_on:
            self.stop()
            report_to(self._token, parent, while_in)

    def stop(self) -> None:
        if self._stopping is not None:
            self._stopping.release()
        self._stopping = None
        self.loaders.close()

    def _start(self) -> None:
        """The thread is none of `threading`'s, so the script does not see it and its tracers do not follow it."""
        self._stopping = _thread.allocate_lock()
        self._stopping.acquire()
        with suppress(RuntimeError):  # the interpreter is exiting
            _thread.start_new_thread(self._run, (self._stopping,))

    def _begin_attempt(self) -> None:
        self.clock.restart()
        self._stalls = Stalls(self._hang_seconds, self.loaders)
        self._under_way = Samples()
        self._window = Samples()
        self._window_step = self._sampled_step = self._most_threads = 0
        self._began = self._window_began = self._sampled = self._pulsed = time.monotonic()

    def _adopt(self, recorder: Recorder) -> None:
        if type(threading.current_thread()).__name__ != "_DummyThread":  # a graph's thread, or ours
            self.clock.thread = threading.get_ident()
        with self._lock:
            self._recorder = recorder
            self._steps = StepEnds(recorder, self.clock, self.loaders)
        recorder.after_step = self._after_step
        recorder.finish_profile = functools.partial(self._finish, recorder)
        if self._stopping is None:
            self._start()

    def _after_step(self) -> None:
        if (steps := self._steps) is None or self._recorder is None:
            return
        steps.end(self.framework)
        if steps.count & (steps.count - 1) == 0:
            self._sampler.learn_loop(self.clock.thread)
        if steps.count == 1 and not self._recorder.muted:
            self._dumps.open(self._recorder.output().stacks_path)

    def _run(self, stopping: Any) -> None:
        leave_signals_to_others(but=pulse.SIGNAL)
        pacer = Pacer(lambda seconds: stopping.acquire(timeout=seconds))
        pulse.give()
        for count in itertools.count():
            if not pacer.wait(pause(self._sampled - self._began, count), count):
                return
            try:
                with self._lock:
                    if stopping is self._stopping:
                        self._sample()
            except Exception as error:
                self._dumps.close()
                self._session.gap(f"{_PART}, from here on", f"tensortap failed with {error!r}.")
                return

    def _sample(self) -> None:
        now = time.monotonic()
        seconds = now - self._sampled
        self._sampled = now
        timed = TIMED_PHASES[self.clock.phase]
        if self._steps is not None:
            self._sampler.is_on_device = self._steps.is_on_device
            self._stalls.usual = self._steps.usual
        training, threads = self._sampler.sample(self.clock.thread)
        self._close_steps()
        if seconds > self._hang_seconds / 2:
            self._note_held_gil()
        if training is not None:
            self._under_way.add("training", timed, training, seconds)
        self._most_threads = max(len(threads), self._most_threads)
        for summary in threads:
            self._under_way.add("thread", timed, summary, seconds / self._most_threads)
        for summary, loading in self.loaders.receive():
            self._under_way.add("loader", timed, summary, loading)
        if training is not None:
            self._watch(phase_of(timed, training), training)
        if now - self._pulsed >= _PULSE_SHARE * self._hang_seconds:
            self._pulsed = now
            pulse.give()
            if not self._stalls.is_stalled:
                self._dumps.clear()

    def _close_steps(self, is_last: bool = False) -> None:
        """Samples are written only once their step has ended. Those up to the end of the first stand apart."""
        steps = self._steps.count if self._steps else 0
        if steps > self._sampled_step:
            self._window.take(self._under_way)
            if not self._sampled_step:
                self._write_window(1)
                self._began = self._sampled
            self._sampled_step = steps
        length = max(_SHORTEST_WINDOW, _SPACING * (self._sampled - self._began))
        if steps > self._window_step and (is_last or self._sampled - self._window_began >= length):
            self._write_window(steps)

    def _write_window(self, until: int) -> None:
        if self._recorder is not None:
            event = StackSamplesEvent(
                step=self._window_step,
                until=until,
                seconds=self._window.stored_seconds(),
                sites=self._window.stored_sites(),
                loop=sorted(self._sampler.loop),
                thread=self.clock.thread or 0,
                loaders=self.loaders.count,
                cores=machine.cores(),
            )
            self._recorder.report(event)
        self._window = Samples()
        self._window_step = until
        self._window_began = self._sampled

    def _watch(self, phase: str, stack: Summary) -> None:
        recorder = self._recorder
        ended = self._stalls.end((self.clock.since, recorder.steps_in_all if recorder else 0))
        if ended is not None and recorder is not None:
            self._stalled.close()
            self._dumps.clear()
            recorder.report(ended)
        # A process that has run no model may be a launcher or a helper. One that waits for these is a worker.
        is_worker = recorder is not None or (
            phase in ("data", "communication") and "rendezvous" not in stack.activities
        )
        if is_worker and (stall := self._stalls.check(self.clock.thread, phase, stack, self._more_on_stall)):
            if recorder is None:
                recorder = self._session.recorder()
                recorder.locate = self.framework.rank_and_size
            if not recorder.muted:
                self._dumps.open(recorder.output().stacks_path)
                recorder.report(stall)
                recorder.flush(upload=False)
                self._dumps.dump()
            self._stalled.close()
            if not stack.activities & {"lock", "sleep"}:  # those waits let Python's handlers run
                self._stalled.enter_context(dying_at_once())

    def _note_held_gil(self) -> None:
        """Keeps a dump as an event once the call has ended, as it does when a signal stops the job."""
        if self._recorder is not None and (dump := self._dumps.take()):
            stack = summarize(dump.stacks.get(self.clock.thread or 0, ()), self._sampler.loop)
            self._recorder.report(self._stalls.after_held_gil(phase_of(TIMED_PHASES[self.clock.phase], stack), stack))

    def _more_on_stall(self) -> dict[str, Any]:
        others = [("thread", one) for one in self._sampler.others(self.clock.thread)]
        others += [("loader", loader.stack) for loader in self.loaders.by_pid.values() if loader.stack]
        return {
            "last_collective": self.framework.last_collective(),
            "others": [
                {"source": source, "frames": one.frames, "inside": one.inside, "activities": sorted(one.activities)}
                for source, one in list(dict.fromkeys(reversed(others)))[:_MOST_OTHERS]
            ],
        }

    def _finish(self, recorder: Recorder) -> None:
        """This may run in a signal handler that interrupted anything, so it does not wait long for the lock."""
        is_locked = self._lock.acquire(timeout=_LOCK_SECONDS)
        try:
            if recorder is self._recorder and self._steps is not None:
                self._finish_attempt(recorder, self._steps)
        finally:
            self._recorder = self._steps = None
            self._stalled.close()
            self._dumps.close()
            self._begin_attempt()
            if is_locked:
                self._lock.release()

    def _finish_attempt(self, recorder: Recorder, steps: StepEnds) -> None:
        self._note_held_gil()
        if ended := self._stalls.end((self.clock.since, recorder.steps_in_all)):
            recorder.report(ended)
        self._close_steps(is_last=True)
        self._window.take(self._under_way)
        self._write_window(steps.count)
        steps.finish()
        error = getattr(sys, "last_value", None) if recorder.status != "completed" else None
        frames = [*traceback.walk_tb(error.__traceback__)][::-1] if error else []
        stack = [Frame(frame.f_code.co_filename, line or 0, frame.f_code.co_name) for frame, line in frames]
        last = summarize(stack or stack_of(self.clock.thread)[0], self._sampler.loop)
        if last.frames and recorder.status in ("failed", "stopped"):
            activities = sorted(last.activities)
            recorder.report(
                LastStackEvent(
                    frames=last.frames, inside=last.inside, activities=activities, collective=last.collective
                )
            )
        if is_out_of_memory(error):
            message = f"{type(error).__name__}: {error}"[:300]
            recorder.report(steps.memory.search([frame for frame, _ in frames], self.framework, message))

    def _forget(self) -> None:
        """A forked child has no thread. It gets one if it goes on to train."""
        self._lock = threading.RLock()
        self._recorder = self._steps = self._stopping = None
        self.loaders.close()
        self.clock.thread = threading.get_ident()
        self.clock.phase = 0
        self._begin_attempt()
        self._dumps.forget()


_profilers: weakref.WeakKeyDictionary[Session, Profiler] = weakref.WeakKeyDictionary()


def _after_fork() -> None:
    for profiler in list(_profilers.values()):
        if profiler.is_on:
            profiler._forget()


os.register_at_fork(after_in_child=_after_fork)
