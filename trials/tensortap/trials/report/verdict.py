"""The diagnosis, with each finding beside the charts that bear it out."""

from __future__ import annotations

from collections.abc import Sequence
from xml.etree.ElementTree import Element

from tensortap.trials.diagnosis import Diagnosis
from tensortap.trials.report.evidence import charts_for
from tensortap.trials.report.figures import Figures
from tensortap.trials.report.markup import Child, element
from tensortap.trials.report.run import Run
from tensortap.trials.rules import Finding
from tensortap.trials.rules.finding import SEVERITIES
from tensortap.trials.words import counted

_MOST_FINDINGS = 24
_MOST_SYMPTOMS = 6


def verdict(run: Run, figures: Figures) -> list[Child]:
    diagnosis = run.diagnosis
    findings = run.diagnosis.findings
    headline = element(f"p.headline.{tone_of(diagnosis)}", badge(run), diagnosis.summary(run.trial.status))
    outcome = element("p", diagnosis.outcome) if diagnosis.ok and diagnosis.outcome else None
    parts: list[Child] = [
        headline,
        outcome,
        *(_finding(run, finding, figures) for finding in findings[:_MOST_FINDINGS]),
    ]
    if (more := len(findings) - _MOST_FINDINGS) > 0:
        parts.append(element("p.missing", f"{counted(more, 'more finding')}: see tensortap diagnose."))
    by_reason: dict[str, list[str]] = {}
    for skipped in diagnosis.skipped:
        by_reason.setdefault(skipped.reason, []).append(skipped.rule)
    lists = [_rules(f"Could not run. {reason}", rules) for reason, rules in by_reason.items()]
    lists += [_rules("Checked.", diagnosis.checked)] * bool(diagnosis.checked)
    return [*parts, element("details.rules", element("summary", "The rules"), *lists)]


def tone_of(diagnosis: Diagnosis) -> str:
    """Green is only for a run with nothing to look at."""
    severities = {finding.severity for finding in diagnosis.findings}
    return next((one for one in SEVERITIES if one in severities), "good" if diagnosis.label == "ok" else "note")


def _rules(heading: str, names: Sequence[str]) -> Element:
    return element("div", element("p", heading), element("ul", *(element("li", name) for name in names)))


def badge(run: Run) -> Element | None:
    return element(f"span.run.run{run.number}", run.label) if run.label else None


def _finding(run: Run, finding: Finding, figures: Figures) -> Element:
    place = [f"step {finding.step:,}" if finding.step is not None else "", str(finding.where)]
    symptoms = [element("li", str(symptom.message)) for symptom in finding.evidence[:_MOST_SYMPTOMS]]
    words = element(
        "div.words",
        element("h3", element("span.severity", finding.severity), element("code", finding.rule)),
        element("p.place", " · ".join(filter(None, place))) if any(place) else None,
        element("p", str(finding.message)),
        element("ul", *symptoms) if symptoms else None,
        element("p.fix", element("b", "Fix "), str(finding.fix)) if finding.fix else None,
    )
    return element(f"article.finding.{finding.severity}", words, figures.grid(charts_for(run, finding), "proof"))
