from __future__ import annotations

import dataclasses
import sys
from typing import Annotated, Any

import typer

from tensortap.sdk import verdict
from tensortap.sdk.cli.output import JsonOption, open_attempt, print_json, progress_bar


def diagnose(
    path: Annotated[str, typer.Argument(metavar="TRIAL", help="The trial's folder or s3:// path.")],
    attempt: Annotated[
        int | None, typer.Option(metavar="N", help="Only this attempt, from 0. Default: each model of the last launch.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Say what went wrong in a run, where, when, and what to change. Exits with 1 on an error or a warning."""
    from tensortap import trials

    with progress_bar("Diagnosing") as on_progress:
        trial = open_attempt(path, attempt)
        diagnosis = trials.diagnose(trial, on_progress=on_progress)
        own = [verdict.AttemptVerdict(trial, diagnosis)]
        verdicts = verdict.launch_verdicts(trial, diagnosis) if attempt is None else own
    if as_json:
        print_json(_to_json(verdicts))
    else:
        width = verdict.terminal_width(sys.stdout.isatty())
        print(*verdict.verdict_lines(verdicts, width, with_skipped=True), sep="\n")
    raise typer.Exit(0 if all(one.diagnosis.ok for one in verdicts) else 1)


def _to_json(verdicts: list[verdict.AttemptVerdict]) -> dict[str, Any]:
    """The last attempt's diagnosis. The problems of earlier ones follow its own, and name their attempt."""
    *earlier, last = verdicts
    problems = [
        dataclasses.replace(finding, message=f"In attempt {one.trial.attempt}, an earlier model: {finding.message}")
        for one in earlier
        for finding in one.diagnosis.findings
        if finding.is_problem
    ]
    findings = sorted([*last.diagnosis.findings, *problems], key=lambda finding: not finding.is_problem)
    return dataclasses.replace(last.diagnosis, findings=tuple(findings)).to_json()
