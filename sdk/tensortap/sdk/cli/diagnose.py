from __future__ import annotations

import sys
from typing import Annotated

import typer

from tensortap.sdk import verdict
from tensortap.sdk.cli.output import JsonOption, console, print_json


def diagnose(
    path: Annotated[str, typer.Argument(metavar="TRIAL", help="The trial's folder or s3:// path.")],
    as_json: JsonOption = False,
) -> None:
    """Say what went wrong in a run, where, when, and what to change. Exits with 1 on an error or a warning."""
    from tensortap import trials

    with console(stderr=True).status("Diagnosing"):
        trial = trials.create_trial(path)
        diagnosis = trials.diagnose(trial)
    if as_json:
        print_json(diagnosis.to_json())
    else:
        width = verdict.terminal_width(sys.stdout.isatty())
        lines = (*verdict.finding_lines(diagnosis, width), *verdict.skipped_lines(diagnosis, width))
        print(*lines, diagnosis.summary(trial.status), sep="\n")
    raise typer.Exit(0 if diagnosis.ok else 1)
