"""A diagnosis as text for people."""

from __future__ import annotations

import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tensortap.containers.messages import say
from tensortap.core.errors import StoreError
from tensortap.core.stores import open_store

if TYPE_CHECKING:
    from tensortap.trials import Diagnosis, Trial

_WIDEST = 120
#: Of more models than this, as a grid search trains, only the first bad ones and the last one are shown.
_MOST_SHOWN = 5


@dataclass(frozen=True)
class AttemptVerdict:
    """The diagnosis of one attempt."""

    trial: Trial
    diagnosis: Diagnosis


def launch_verdicts(trial: Trial, diagnosis: Diagnosis) -> list[AttemptVerdict]:
    """The verdict on each model of the trial's launch, in order. `diagnosis` is that of `trial`'s own attempt."""
    from tensortap.trials import create_trial, diagnose

    verdicts = []
    for attempt in trial.launch_attempts:
        if attempt == trial.attempt:
            verdicts.append(AttemptVerdict(trial, diagnosis))
        else:
            other = create_trial(trial.path, attempt=attempt)
            verdicts.append(AttemptVerdict(other, diagnose(other)))
    return verdicts


def verdict_lines(verdicts: Sequence[AttemptVerdict], width: int, with_skipped: bool = False) -> Iterator[str]:
    """The verdicts as text. If there are several, each gets a heading, and a last line sums them up."""
    from tensortap.trials.verdict_display import finding_lines, skipped_lines, wrapped

    numbered = list(enumerate(verdicts, 1))
    if len(verdicts) > _MOST_SHOWN:
        first_bad = [(number, verdict) for number, verdict in numbered[:-1] if not verdict.diagnosis.ok]
        numbered = [*first_bad[: _MOST_SHOWN - 1], numbered[-1]]
        command = f"tensortap compare {shlex.quote(verdicts[-1].trial.path)}"
        yield f"Showing {len(numbered)} of {len(verdicts)} models. List them all with: {command}"
    for number, verdict in numbered:
        if len(verdicts) > 1:
            yield f"Attempt {verdict.trial.attempt} (model {number} of {len(verdicts)}):"
        yield from finding_lines(verdict.diagnosis, width)
        if with_skipped:
            yield from skipped_lines(verdict.diagnosis, width)
        if verdict.diagnosis.ok:
            yield from wrapped(verdict.diagnosis.outcome, "", width)
        yield verdict.diagnosis.summary(verdict.trial.status)
    bad = [str(verdict.trial.attempt) for verdict in verdicts if not verdict.diagnosis.ok]
    if len(verdicts) > 1 and bad:
        yield f"{len(bad)} of {len(verdicts)} models went badly: attempt{'s' * (len(bad) > 1)} {', '.join(bad)}."


def say_verdict(location: str) -> None:
    """Ends `tensortap run` and `fit`. Their result is the script's, so nothing that goes wrong here may change it."""
    command = f"tensortap diagnose {shlex.quote(location)}"
    try:
        from tensortap.trials import create_trial, diagnose

        trial = create_trial(location)
        diagnosis = diagnose(trial)
        width = terminal_width(sys.stderr.isatty()) - len("tensortap: ")
        for line in verdict_lines(launch_verdicts(trial, diagnosis), width):
            say(line)
        if diagnosis.skipped and trial.with_health_record().tensor_names():
            say(f"See which, and why, with: {command}")
    except (Exception, KeyboardInterrupt) as error:
        say(f"The trial was not diagnosed: {str(error) or repr(error)} Try again with: {command}")


def say_job_verdict(location: str) -> None:
    """Ends a wait for an estimator's job."""
    from tensortap.trials.reader.index import holds_trial

    with suppress(StoreError):  # `say_verdict` then says so
        if not holds_trial(open_store(location)):
            say(
                f"Nothing was recorded at {location}. Either the job ended before its script started, or it ran the "
                "entry point of an image that lacks tensortap: then name the script in entry_point."
            )
            return
    say_verdict(location)
    say(f"See the trial with: tensortap show {shlex.quote(location)}")


def terminal_width(is_terminal: bool) -> int:
    """Lines that go to a pipe are not wrapped."""
    return max(min(shutil.get_terminal_size().columns, _WIDEST), 40) if is_terminal else sys.maxsize
