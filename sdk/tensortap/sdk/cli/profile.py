from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

import typer

from tensortap.containers.messages import say
from tensortap.sdk.cli.output import AttemptOption, JsonOption, attempt_notes, open_attempt, print_json, print_table


def profile(
    path: Annotated[str, typer.Argument(metavar="TRIAL", help="The trial's folder or s3:// path.")],
    as_json: JsonOption = False,
    trace: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a timeline that Perfetto opens.")] = None,
    attempt: AttemptOption = None,
) -> None:
    """Show where a step's time and memory go, by phase, function and worker."""
    from tensortap.trials.profile import summary
    from tensortap.trials.profile.tables import tables_of
    from tensortap.trials.profile.trace import trace_of

    trial = open_attempt(path, attempt)
    found = summary.profile(trial)
    if trace:
        trace.parent.mkdir(parents=True, exist_ok=True)
        trace.write_text(json.dumps(trace_of(trial.with_health_record())))
        say(f"Wrote {trace}. Open it at https://ui.perfetto.dev.")
    if as_json:
        print_json({"path": trial.path, **found.to_json()})
        return
    for note in attempt_notes(trial):
        print(note)
    for number, table in enumerate(tables_of(found)):
        print("\n" * bool(number) + table.title)
        print_table(table.headers, table.rows)
