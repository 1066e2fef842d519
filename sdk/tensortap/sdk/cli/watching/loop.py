"""Polls a trial until its job is over."""

from __future__ import annotations

import time
from collections.abc import Iterable

from tensortap.core.errors import StoreError, TrialNotFound
from tensortap.sdk.cli.watching.progress import progress_of
from tensortap.sdk.cli.watching.screen import Screen
from tensortap.trials import Diagnosis, Trial, create_trial, diagnose
from tensortap.trials.analysis.stored import worker_states
from tensortap.trials.facts import gap_text
from tensortap.trials.rules import Finding, evaluate
from tensortap.trials.rules.builtin.completeness import incomplete_record
from tensortap.trials.rules.builtin.hangs import hang
from tensortap.trials.verdict_display import finding_lines

#: The largest shares of our time for reading progress and for the rules. A long job is thus polled less often.
_PROGRESS_SHARE = 0.1
_RULES_SHARE = 0.05
_TRIAL_POLL_SECONDS = 1.0
#: A slow poll, as during an outage, does not put off the next by more than this.
_LONGEST_PAUSE = 20.0


def wait_for_trial(path: str, timeout: float, screen: Screen, attempt: int = -1) -> Trial:
    deadline = time.monotonic() + timeout
    is_waiting = False
    while True:
        try:
            return create_trial(path, attempt=attempt)
        except TrialNotFound as error:
            if (left := deadline - time.monotonic()) <= 0:
                waited = f" None began in {timeout:g} s; --timeout waits longer." * is_waiting
                raise TrialNotFound(f"{error}{waited}") from None
            if not is_waiting:
                screen.say([f"{error} Waiting up to {timeout:g} s for one to begin."])
            is_waiting = True
        time.sleep(min(left, _TRIAL_POLL_SECONDS))


class Watcher:
    """Polls a trial and prints its progress. `timeout` is how long the trial may stay unreadable."""

    def __init__(self, trial: Trial, screen: Screen, interval: float, timeout: float) -> None:
        self._trial = trial
        self._screen = screen
        self._interval = interval
        self._timeout = timeout
        trial.dynamic_refresh = False  # one listing for each poll
        self._attempt = trial.attempt
        self._said: set[tuple[str, ...]] = set()
        self._diagnosed: tuple[int, bool] = 0, False
        self._rules_due = 0.0
        self._failing_since: float | None = None

    def follow(self) -> Diagnosis:
        """Returns the verdict on the whole run."""
        while True:
            began = time.monotonic()
            pause = self._interval
            try:
                if not self._poll():
                    return diagnose(self._trial)
                pause = max(pause, min((time.monotonic() - began) / _PROGRESS_SHARE, _LONGEST_PAUSE))
                self._run_rules()
                self._failing_since = None
            except (StoreError, TrialNotFound) as error:
                self._tolerate_error(error, began)
            time.sleep(pause)

    def _poll(self) -> bool:
        """Returns whether the job is running."""
        trial = self._trial
        trial.refresh_data()
        if trial.attempt != self._attempt:
            news = "trains a fresh model" if self._attempt in trial.launch_attempts else "has started again"
            self._screen.say([f"The job {news}. Following attempt {trial.attempt}."])
            self._attempt = trial.attempt
            self._said = set()
            self._diagnosed = 0, False
        self._screen.show(progress := progress_of(trial))
        new = [gap for gap in trial.gaps if self._is_new("gap", gap.what.partition(" (")[0], gap.reason)]
        self._screen.say(f"GAP {gap_text(gap)}" for gap in new)
        return progress.status == "running"

    def _run_rules(self) -> None:
        """Runs the rules when they are due, or at once after a first NaN."""
        began = time.monotonic()
        state = (self._trial.step_count(), self._trial.incident() is not None)
        if any(worker.stacks for worker in worker_states(self._trial)):  # one stands still
            self._say(evaluate(hang, self._trial).findings)
        if state == self._diagnosed or (began < self._rules_due and state[1] == self._diagnosed[1]):
            return
        diagnosis = diagnose(self._trial)
        self._diagnosed = state
        self._rules_due = began + (time.monotonic() - began) / _RULES_SHARE
        self._say(one for one in diagnosis.findings if one.rule != incomplete_record.name)  # it repeats the gaps

    def _say(self, findings: Iterable[Finding]) -> None:
        new = tuple(one for one in findings if self._is_new("finding", one.rule, one.severity, one.where))
        self._screen.say(finding_lines(Diagnosis(new, (), ()), self._screen.width))

    def _is_new(self, *key: str) -> bool:
        is_new = key not in self._said
        self._said.add(key)
        return is_new

    def _tolerate_error(self, error: OSError, began: float) -> None:
        if self._failing_since is None:
            self._failing_since = began
            self._screen.say([f"{error} Trying again for up to {self._timeout:g} s."])
        if time.monotonic() - self._failing_since >= self._timeout:
            raise error
