from __future__ import annotations

import os
from typing import Annotated

import typer

from tensortap.core.errors import ConfigError
from tensortap.core.stores import open_store
from tensortap.sdk.cli.output import JsonOption, one_line, print_json, print_table, progress_bar
from tensortap.sdk.cli.report import place_of
from tensortap.sdk.plan import DEFAULT_OUTPUT

_PATHS = f"Trials, or folders or s3:// paths that hold some. Default: {DEFAULT_OUTPUT}."
_BY = "Rank by this metric or setting, or by loss, step_time or memory. Default: eval_loss."
_ORDER = "Put the lowest or the highest first. Default: lowest for a loss or an error, highest for other metrics."
_OUT = "Also write one HTML page of overlaid curves to this file or folder."


def compare(
    paths: Annotated[list[str] | None, typer.Argument(metavar="[PATH]...", help=_PATHS)] = None,
    by: Annotated[str | None, typer.Option(metavar="NAME", help=_BY)] = None,
    ascending: Annotated[bool | None, typer.Option("--ascending/--descending", help=_ORDER)] = None,
    out: Annotated[str | None, typer.Option(metavar="FILE", help=_OUT)] = None,
    as_json: JsonOption = False,
) -> None:
    """Set many runs side by side, best first: the settings that differ, losses, metrics, speed and verdict."""
    from tensortap import trials
    from tensortap.trials.report import sweep_report

    for path in paths or ():
        if path.endswith(".html") and not os.path.isdir(path):
            raise ConfigError(f"{path} stands where a trial belongs. To write to it, put --out before it.")
    place = None if out is None else place_of(out, "sweep")
    with progress_bar("Reading trials") as on_progress:
        sweep = trials.compare(paths or DEFAULT_OUTPUT, by=by, ascending=ascending, on_progress=on_progress)
    written = None
    if place:
        folder, name = place
        store = open_store(folder)
        store.put(name, sweep_report(sweep))
        written = f"{store.location}/{name}"
    if as_json:
        print_json(sweep.to_json() | ({"report": written} if written else {}))
        return
    print_table(*sweep.table(), split=True)
    for note in [*sweep.notes(), *([f"Wrote {written}."] if written else [])]:
        print(one_line(note))
