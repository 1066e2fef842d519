"""Runs a job's commands, passes signals on to them, and says how the job ended. Every launcher uses this."""

from __future__ import annotations

import dataclasses
import os
import signal
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from tensortap.containers.contract.hosts import ONE_HOST, Hosts
from tensortap.containers.messages import say
from tensortap.containers.supervisor.child import Child, Command
from tensortap.containers.supervisor.failures import Failure, find_failure, last_lines
from tensortap.containers.supervisor.gil import GilWatch
from tensortap.containers.supervisor.hangs import HangReporter
from tensortap.containers.supervisor.notices import Notices
from tensortap.containers.supervisor.recording import Recording
from tensortap.containers.supervisor.rules.webhook_variables import is_webhook_variable
from tensortap.containers.supervisor.signals import (
    STOPPING,
    Signals,
    describe_exit,
    grace_seconds,
    has_stop_signal,
    signal_name,
)
from tensortap.core import environment, machine
from tensortap.core.errors import ConfigError
from tensortap.core.secrets import Secrets

#: Called several times a second while the job runs, so it must not block. It stops the job by returning the reason.
Watch = Callable[[], str | None]

_POLL_SECONDS = 0.1
_LEFTOVER_SECONDS = 5.0
#: How long a host whose workers lost their peers leaves it to the host that is to blame to fail the job first.
_FAILED_HOST_SECONDS = 30.0
#: How long before a command's end one of its workers may have been killed. torchrun waits that long for the others.
_KILL_SECONDS = 35.0


@dataclass(frozen=True)
class JobOutcome:
    """The result of a supervised job.

    Attributes:
        status: completed, failed or stopped.
        exit_code: The last command's, as a shell would report it.
        detail: For a command that failed, its traceback, or else the end of its stderr.
        output: The same, after the last lines that it printed before.
        by_watch: Whether the job stopped itself, for a rule or its time limit.
    """

    status: str
    exit_code: int
    reason: str = ""
    detail: str = ""
    by_watch: bool = False
    output: str = ""


def time_limit(seconds: float) -> Watch:
    deadline = time.monotonic() + seconds
    return lambda: f"The job ran for its max_run of {seconds:g} seconds." if time.monotonic() >= deadline else None


def script_variables() -> dict[str, str]:
    """This process's environment, less what would tie a script to another job's trial, and less webhooks."""
    ours = (environment.CONFIG, environment.SMDEBUG_CONFIG, environment.JOB, environment.ORIGIN, environment.SHOWN_PATH)
    return {name: value for name, value in os.environ.items() if name not in ours and not is_webhook_variable(name)}


class Supervisor:
    """Runs a job's commands and evaluates its rules. The rules' statuses are kept in the file `rule_results`."""

    def __init__(
        self,
        recording: Recording | None,
        signals: Signals,
        secrets: Secrets,
        watches: Sequence[Watch] = (),
        rule_results: Path | None = None,
        hosts: Hosts = ONE_HOST,
        notices: Notices | None = None,
    ) -> None:
        self._hosts = hosts
        self._notices = notices
        self._recording = recording
        self._signals = signals
        self._watches = list(watches)
        self._secrets = secrets
        self._rules = None
        if recording and recording.rules:
            from tensortap.containers.supervisor.rules.live import LiveRules  # loads NumPy

            self._rules = LiveRules(recording, rule_results, secrets)
            self._watches.append(notices.shared(self._rules.watch) if notices else self._rules.watch)
        self._grace = grace_seconds()
        self._stop_reason = ""
        self._by_watch = False
        self._kill_at = self._interrupted_until = 0.0
        self._has_killed = False
        #: The kernel's count of kills for lack of memory, at some recent times.
        self._memory_kills: deque[float] = deque(maxlen=round(_KILL_SECONDS / _POLL_SECONDS))

    def run(self, commands: Sequence[Command]) -> JobOutcome:
        """Runs them in order until one does not complete, then ends the trial. The last is the script."""
        outcome = JobOutcome("failed", 1, "The supervisor failed.")
        try:
            with self._secrets.handed_down() as variables:
                for command in commands:
                    told = dataclasses.replace(command, variables={**command.variables, **variables})
                    if (outcome := self._run(told, command is commands[-1])).status != "completed":
                        break
        finally:
            if self._recording:
                self._signals.clear()
                self._recording.end(
                    outcome.status,
                    outcome.reason,
                    outcome.exit_code,
                    give_up=lambda: signal.SIGINT in self._signals,
                    detail=outcome.output,
                )
            if self._recording and self._rules:
                if self._recording.is_first_host and outcome.status == "completed":
                    self._recording.await_other_hosts(self._got_stop_signal)
                self._rules.finish(outcome.status == "stopped", self._got_stop_signal)
            if self._notices:
                self._notices.close()
        return outcome

    def _got_stop_signal(self) -> bool:
        return has_stop_signal(self._signals)

    def _while_waiting(self) -> bool:
        if self._recording:
            self._recording.beat()
        return self._got_stop_signal()

    def _run(self, command: Command, is_script: bool) -> JobOutcome:
        try:
            if self._rules and is_script:
                self._rules.start(command, script_variables(), self._while_waiting)
            if self._recording:
                command = dataclasses.replace(command, variables={**command.variables, **self._recording.variables()})
            child = Child(command)
        except ConfigError as error:
            return JobOutcome("failed", 2, self._secrets.scrub(str(error)))
        code = self._follow(child, command, is_script)
        self._poll(child, ended=True)
        stopped = bool(self._stop_reason) or time.monotonic() < self._interrupted_until
        if stopped or command.batch:
            self._end_leftovers(child, self._grace if stopped else _LEFTOVER_SECONDS)

        # Scrubbed first, since what is kept of it may be cut in the middle of a secret.
        tails = child.tails(self._while_waiting)
        stdout, stderr = (self._secrets.scrub(tail) if code else "" for tail in tails)
        failure = find_failure(code, stderr)
        if code and not stopped and self._hosts.several and failure.lost_its_peer:
            stopped = self._wait_for_failed_host(child)
        exit_code = 128 - code if code < 0 else code
        ending = self._ending(command, failure)
        if stopped or code == -signal.SIGINT:
            reason = (
                f"{self._stop_reason or 'Stopped by SIGINT.'} {'' if failure.is_torchrun_signal else ending}".strip()
            )
            return JobOutcome("stopped", exit_code, reason, by_watch=self._by_watch)
        if code == 0:
            return JobOutcome("completed", 0)
        # A worker that was killed raised nothing, and its peers' exceptions are not its own.
        recorded = self._recording.worker_failure() if self._recording and failure.rank is None else ""
        cause = "" if failure.rank is not None and failure.code < 0 else failure.exception or recorded
        output = "\n".join(filter(None, (last_lines(stdout), failure.before, failure.detail)))
        return JobOutcome("failed", exit_code, f"{ending} {cause}".strip(), failure.detail, output=output)

    def _follow(self, child: Child, command: Command, is_script: bool) -> int:
        recording = self._recording
        is_reported = recording and any(spec.rule.lower() in ("hang", "diagnose") for spec in recording.rules)
        with ExitStack() as stack:
            if recording and recording.is_first_host and is_script and not is_reported:
                stack.callback(HangReporter(recording, command.python, script_variables()).close)
            if recording and is_script:
                stack.callback(GilWatch(recording).close)
            self._memory_kills.append(machine.kills_for_memory())
            while (code := child.wait(_POLL_SECONDS)) is None:
                self._memory_kills.append(machine.kills_for_memory())
                self._poll(child)
        return code

    def _ending(self, command: Command, failure: Failure) -> str:
        where = [self._hosts.current] * self._hosts.several + [f"rank {failure.rank}"] * (failure.rank is not None)
        name = f"{command.name} ({', '.join(where)})" if where else command.name
        if self._has_killed:
            how = describe_exit(failure.code, f"which tensortap sent when its {self._grace:g} seconds were over")
        elif failure.code in (-9, 128 + 9) and machine.kills_for_memory() > self._memory_kills[0]:
            how = "was killed by SIGKILL, which the kernel sent for lack of memory"
        else:
            how = describe_exit(failure.code)
        return f"{name} {how}."

    def _wait_for_failed_host(self, child: Child) -> bool:
        """A job fails with the words of the first host that does. True if the job was stopped meanwhile."""
        deadline = time.monotonic() + _FAILED_HOST_SECONDS
        while not self._stop_reason and time.monotonic() < deadline:
            self._poll(child)
            time.sleep(_POLL_SECONDS)
        return bool(self._stop_reason)

    def _poll(self, child: Child, ended: bool = False) -> None:
        while self._signals:
            self._pass_on(child, self._signals.popleft())
        if ended:
            return
        if self._recording:
            self._recording.beat()
        if not self._stop_reason and (reason := next(filter(None, (watch() for watch in self._watches)), None)):
            self._by_watch = True
            self._begin_stop(reason)
            child.send(signal.SIGTERM)
        if self._stop_reason and time.monotonic() >= self._kill_at:
            self._has_killed = True
            child.send(signal.SIGKILL)

    def _pass_on(self, child: Child, number: int) -> None:
        if number == signal.SIGINT:
            # A script may catch Ctrl-C and go on, as a debugger does, so this one sets no deadline.
            self._interrupted_until = time.monotonic() + self._grace
        elif number in STOPPING:
            if self._stop_reason:
                return  # a second SIGTERM would break into the handler of the first
            self._begin_stop(f"Stopped by {signal_name(number)}.")
        if not (child.shares_terminal and number in (signal.SIGINT, signal.SIGQUIT)):  # the terminal sent it those
            child.send(number)

    def _begin_stop(self, reason: str) -> None:
        self._stop_reason = reason
        self._kill_at = time.monotonic() + self._grace
        say(f"{reason} The script has {self._grace:g} seconds to end.")

    def _end_leftovers(self, child: Child, seconds: float) -> None:
        """A shell script that is stopped dies at once, and leaves the training process that it started."""
        deadline = time.monotonic() + seconds
        number = int(signal.SIGTERM)
        while child.send_to_leftovers(number) and time.monotonic() < deadline:
            number = 0
            time.sleep(_POLL_SECONDS)
            if self._recording:
                self._recording.beat()
        child.send_to_leftovers(signal.SIGKILL)
