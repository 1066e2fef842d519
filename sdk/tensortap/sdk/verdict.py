"""A diagnosis as text for people."""

from __future__ import annotations

import re
import shlex
import shutil
import sys
import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tensortap.containers.messages import say

if TYPE_CHECKING:
    from tensortap.trials import Diagnosis, Finding

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_WIDEST = 120


def say_verdict(location: str) -> None:
    """Ends `tensortap run`. The exit code is the script's, so nothing that goes wrong here may change it."""
    command = f"tensortap diagnose {shlex.quote(location)}"
    try:
        from tensortap.trials import create_trial, diagnose

        trial = create_trial(location)
        diagnosis = diagnose(trial)
        width = terminal_width(sys.stderr.isatty()) - len("tensortap: ")
        for line in (*finding_lines(diagnosis, width), diagnosis.summary(trial.status)):
            say(line)
        if diagnosis.skipped and trial.tensor_names():
            say(f"See which, and why, with: {command}")
    except (Exception, KeyboardInterrupt) as error:
        say(f"The trial was not diagnosed: {str(error) or repr(error)} Try again with: {command}")


def terminal_width(is_terminal: bool) -> int:
    """Lines that go to a pipe are not wrapped."""
    return max(min(shutil.get_terminal_size().columns, _WIDEST), 40) if is_terminal else sys.maxsize


def finding_lines(diagnosis: Diagnosis, width: int) -> Iterator[str]:
    for finding in diagnosis.findings:
        yield from _wrapped(f"{finding.severity.upper()} {_heading(finding)}", "", width)
        yield from _wrapped(finding.message, "  ", width)
        for symptom in finding.evidence:
            yield from _wrapped(f"Symptom: {symptom.message}", "  ", width)
        if finding.fix:
            yield from _wrapped(f"Fix: {finding.fix}", "  ", width)


def skipped_lines(diagnosis: Diagnosis, width: int) -> Iterator[str]:
    by_reason: dict[str, list[str]] = {}
    for skipped in diagnosis.skipped:
        by_reason.setdefault(skipped.reason, []).append(skipped.rule)
    for reason, rules in by_reason.items():
        yield from _wrapped(f"SKIPPED {', '.join(rules)}", "", width)
        yield from _wrapped(reason, "  ", width)


def _heading(finding: Finding) -> str:
    step = "" if finding.step is None else f" at step {finding.step}"
    return f"{finding.rule}{step}{f' in {finding.where}' if finding.where else ''}"


def _wrapped(text: str, indent: str, width: int) -> list[str]:
    """Names come from users' scripts, so control characters in them are shown and not obeyed."""
    text = _CONTROL.sub(lambda match: " " if match[0] == "\n" else ascii(match[0])[1:-1], str(text))
    return textwrap.wrap(
        text, width, initial_indent=indent, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
