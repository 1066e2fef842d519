from __future__ import annotations

import os
import re
from typing import Annotated

import typer

from tensortap.core.errors import ConfigError
from tensortap.core.stores import is_s3, open_store
from tensortap.sdk.cli.output import (
    AttemptOption,
    JsonOption,
    attempt_notes,
    console,
    one_line,
    open_attempt,
    print_json,
)

_OUT = "The file to write, or a folder for it; either may be on s3://. Default: ./NAME-report.html."
_LONGEST_NAME = 50


def report(
    path: Annotated[str, typer.Argument(metavar="TRIAL", help="The trial's folder or s3:// path.")],
    other: Annotated[str | None, typer.Argument(metavar="[OTHER]", help="A second trial to compare it with.")] = None,
    out: Annotated[str, typer.Option(metavar="FILE", help=_OUT)] = "./",
    attempt: AttemptOption = None,
    other_attempt: Annotated[
        int | None, typer.Option(metavar="N", help="The attempt to compare with: of OTHER, or else of TRIAL.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Write one HTML file that shows a run, or two, and works offline."""
    from tensortap.trials import report as reports

    if other and other.endswith(".html") and not os.path.isdir(other):
        raise ConfigError(f"{other} stands where a second trial belongs. To write to it, put --out before it.")
    with console(stderr=True).status("Reading"):
        trials = [open_attempt(path, attempt)]
        if other is not None or other_attempt is not None:
            trials.append(open_attempt(path if other is None else other, other_attempt))
        folder, name = place_of(out, "-vs-".join(re.sub(r"[^\w.-]+", "_", one.name)[:_LONGEST_NAME] for one in trials))
        store = open_store(folder)
        made = reports.report(*trials)
        store.put(name, made.html)
    written = f"{store.location}/{name}"
    if as_json:
        runs = [
            {"path": trial.path, "status": trial.status, **diagnosis.to_json()}
            for trial, diagnosis in zip(trials, made.diagnoses, strict=True)
        ]
        print_json(
            {"path": written, "bytes": len(made.html), "trials": runs, "diff": made.diff and made.diff.to_json()}
        )
    else:
        for line in (*attempt_notes(trials[0]), f"Wrote {written} ({len(made.html) / 1e6:.1f} MB)."):
            console().print(one_line(line), soft_wrap=True)


def place_of(out: str, stem: str) -> tuple[str, str]:
    """The folder and the file's name."""
    if not out:
        raise ConfigError("--out is empty. Give it a file's name, such as report.html.")
    if out.endswith("/") or os.path.isdir(out) or (is_s3(out) and out.count("/") < 3):
        return out, f"{stem}-report.html"
    if os.path.exists(out) and not os.path.isfile(out):
        raise ConfigError(f"{out} is not a regular file. Give --out a file's name, such as report.html.")
    folder, name = os.path.split(out)
    return folder or ".", name
