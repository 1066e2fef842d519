"""A diagnosis as text for people, and as HTML for a notebook."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from tensortap.trials.display import html_block, html_table, html_text
from tensortap.trials.rules.finding import Finding, Skipped
from tensortap.trials.text import printable
from tensortap.trials.words import counted

_WIDTH = 100
#: They stand out on a light and on a dark background.
_COLOURS = {"error": "#d9363e", "warning": "#d48806", "note": "#8c8c8c"}


class Verdict(Protocol):
    """What is shown of a `Diagnosis`."""

    @property
    def findings(self) -> Sequence[Finding]: ...

    @property
    def skipped(self) -> Sequence[Skipped]: ...

    @property
    def outcome(self) -> str: ...

    @property
    def status(self) -> str: ...

    @property
    def ok(self) -> bool: ...

    def summary(self, status: str) -> str: ...


@dataclass(frozen=True, repr=False)
class AttemptDisplay:
    """The verdict under a notebook's cell, with the call that opens its attempt."""

    path: str
    attempt: int
    diagnosis: Verdict

    def __repr__(self) -> str:
        return f"{diagnosis_text(self.diagnosis)}\n{self._how_to_open()}"

    def _repr_html_(self) -> str:
        return diagnosis_html(self.diagnosis) + html_block([f"<small>{html_text(self._how_to_open())}</small>"])

    def _how_to_open(self) -> str:
        return f"Open it with tensortap.trials.create_trial({self.path!r}, attempt={self.attempt})"


def diagnosis_text(diagnosis: Verdict) -> str:
    outcome = wrapped(diagnosis.outcome, "", _WIDTH) if diagnosis.ok else []
    return "\n".join([*finding_lines(diagnosis, _WIDTH), *outcome, diagnosis.summary(diagnosis.status)])


def diagnosis_html(diagnosis: Verdict) -> str:
    parts = [f"<p><b>{html_text(diagnosis.summary(diagnosis.status))}</b></p>", *map(_html, diagnosis.findings)]
    if diagnosis.ok and diagnosis.outcome:
        parts.append(f"<p>{html_text(diagnosis.outcome)}</p>")
    if diagnosis.skipped:
        rows = [(", ".join(rules), reason) for reason, rules in _skipped_by_reason(diagnosis).items()]
        title = f"{counted(len(diagnosis.skipped), 'rule')} could not run"
        parts.append(f"<details><summary>{title}</summary>{html_table(('rules', 'reason'), rows)}</details>")
    return html_block(parts)


def finding_lines(diagnosis: Verdict, width: int) -> Iterator[str]:
    for finding in diagnosis.findings:
        yield from wrapped(_heading(finding), "", width)
        for paragraph in _paragraphs(finding):
            yield from wrapped(paragraph, "  ", width)


def skipped_lines(diagnosis: Verdict, width: int) -> Iterator[str]:
    for reason, rules in _skipped_by_reason(diagnosis).items():
        yield from wrapped(f"SKIPPED {', '.join(rules)}", "", width)
        yield from wrapped(reason, "  ", width)


def wrapped(text: str, indent: str, width: int) -> list[str]:
    """Names come from users' scripts, so control characters in them are shown and not obeyed."""
    text = printable(str(text).replace("\n", " "))
    return textwrap.wrap(
        text, width, initial_indent=indent, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )


def _html(finding: Finding) -> str:
    body = "".join(f"<div>{html_text(' '.join(str(one).splitlines()))}</div>" for one in _paragraphs(finding))
    style = f"border-left: 4px solid {_COLOURS[finding.severity]}; padding-left: 0.7em; margin: 0.7em 0"
    return f'<div style="{style}"><b>{html_text(_heading(finding))}</b>{body}</div>'


def _heading(finding: Finding) -> str:
    step = "" if finding.step is None else f" at step {finding.step}"
    return f"{finding.severity.upper()} {finding.rule}{step}{f' in {finding.where}' if finding.where else ''}"


def _paragraphs(finding: Finding) -> Iterator[str]:
    yield finding.message
    for symptom in finding.evidence:
        yield f"Symptom: {symptom.message}"
    if finding.fix:
        yield f"Fix: {finding.fix}"


def _skipped_by_reason(diagnosis: Verdict) -> dict[str, list[str]]:
    by_reason: dict[str, list[str]] = {}
    for skipped in diagnosis.skipped:
        by_reason.setdefault(skipped.reason, []).append(skipped.rule)
    return by_reason
