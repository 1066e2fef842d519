"""Samples the stacks of this process's threads."""

from __future__ import annotations

import signal
import sys
from collections.abc import Iterable
from threading import get_ident
from types import CodeType

from tensortap.core.stacks import Frame, Summary, summarize
from tensortap.injector.profiling.clock import jitter
from tensortap.injector.profiling.frames import calls_at, innermost_codes, stack_of

#: The time between samples grows from the one to the other, so that a short run has enough and a long one pays little.
_SHORTEST_PAUSE = 0.01
_LONGEST_PAUSE = 0.1
_PAUSE_PER_SECOND = 1 / 200
_PAUSE_BESIDE_A_PROFILER = 1.0
_MOST_REMEMBERED = 4096
_NEED_A_DEVICE = frozenset(("copy", "device_wait"))
_WAITING = {"wait", "_wait_for_tstate_lock", "select", "poll", "_worker", "accept", "_recv", "join", "get", "put"}


def pause(seconds_so_far: float, count: int) -> float:
    """The time until the next sample. A profiler of the script's would record this thread too, so it is then rare."""
    monitoring = getattr(sys, "monitoring", None)
    if sys.getprofile() is not None or (monitoring and monitoring.get_tool(monitoring.PROFILER_ID)):
        return _PAUSE_BESIDE_A_PROFILER
    return min(max(seconds_so_far * _PAUSE_PER_SECOND, _SHORTEST_PAUSE), _LONGEST_PAUSE) * jitter(count)


def leave_signals_to_others(but: int = 0) -> None:
    """A signal must interrupt the script's own threads, or wait while the script blocks it."""
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {but})


def _is_waiting(code: CodeType) -> bool:
    return code.co_name in _WAITING and Frame(code.co_filename, 0, "").origin == "python"


class Sampler:
    """Summarizes stacks, and remembers the summaries, since a loop is at the same few places again and again.

    Attributes:
        loop: The script's functions that were running at the end of a step.
    """

    def __init__(self) -> None:
        self.loop: frozenset[str] = frozenset()
        self.is_on_device = False
        self._known: dict[tuple[Frame, ...], Summary] = {}

    def learn_loop(self, thread: int | None) -> None:
        stack, _ = stack_of(thread)
        if names := {frame.function for frame in stack if frame.origin == "script"} - self.loop:
            self.loop |= names
            self._known = {}

    def sample(self, training: int | None) -> tuple[Summary | None, list[Summary]]:
        """The training thread's stack, and those of other threads that are at work in the script's own code."""
        own = self._summary(*stack_of(training))
        skipped = training, get_ident()
        threads = (one for one, code in innermost_codes().items() if one not in skipped and not _is_waiting(code))
        return own, self._in_the_script(threads)

    def sample_inside(self, thread: int, function: str) -> Summary | None:
        """A thread's stack from the innermost call of that function on, if it is in one."""
        stack, code = stack_of(thread)
        depth = next((depth for depth, one in enumerate(stack) if one.function == function), None)
        return None if depth is None else self._summary(stack[: depth + 1], code)

    def others(self, training: int | None) -> list[Summary]:
        """The stacks of all other threads that are in the script's own code, at work or not."""
        return self._in_the_script(one for one in innermost_codes() if one != training)

    def _in_the_script(self, threads: Iterable[int]) -> list[Summary]:
        return [summary for one in threads if (summary := self._summary(*stack_of(one))) and summary.frames]

    def _summary(self, stack: tuple[Frame, ...], code: CodeType | None) -> Summary | None:
        if code is None:
            return None
        if (summary := self._known.get(stack)) is None:
            if len(self._known) >= _MOST_REMEMBERED:
                self._known = {}
            summary = summarize(stack, self.loop)
            summary = self._known[stack] = summary._replace(
                activities=summary.activities | calls_at(code, stack[0].line)
            )
        if not self.is_on_device and not summary.activities.isdisjoint(_NEED_A_DEVICE):
            return summary._replace(activities=summary.activities - _NEED_A_DEVICE)
        return summary
