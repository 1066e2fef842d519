from __future__ import annotations

from typing import Annotated, Any

import typer

from tensortap.core.errors import ConfigError, TensortapError
from tensortap.core.stores import open_store
from tensortap.sdk.cli.output import (
    AttemptOption,
    JsonOption,
    attempt_notes,
    console,
    one_line,
    open_attempt,
    print_json,
    print_table,
)
from tensortap.sdk.plan import DEFAULT_OUTPUT


def ls(
    path: Annotated[str, typer.Argument(help="A trial, or a folder or s3:// path that holds some.")] = DEFAULT_OUTPUT,
    attempt: AttemptOption = None,
    as_json: JsonOption = False,
) -> None:
    """List a trial's tensors, or the trials below a path."""
    from tensortap.trials.discovery import find_trials

    root = open_store(path)
    location = root.location
    with console(stderr=True).status("Reading"):
        found = [store.location for store in find_trials(root)]
    if found == [location]:
        _list_tensors(location, attempt, as_json)
    elif attempt is not None:
        raise ConfigError(f"--attempt applies to one trial, and {location} is a folder of trials. Name one of them.")
    else:
        _list_trials(found, as_json)


def _list_tensors(location: str, attempt: int | None, as_json: bool) -> None:
    from tensortap.trials.facts import counts_text, notes, tensor_facts

    with console(stderr=True).status("Reading"):
        trial = open_attempt(location, attempt)
        tensors = [tensor_facts(trial, name) for name in trial.tensor_names()]
    if as_json:
        attempts = {"attempt": trial.attempt, "attempts": trial.attempts}
        print_json({"path": location, "status": trial.status, **attempts, "tensors": tensors})
        return
    rows = [
        [
            *(facts[key] for key in ("name", "kind", "dtype", "shape")),
            counts_text(facts["saved_steps"]),
            "values" if facts["has_values"] else "statistics" if facts["statistics"] else "shape",
        ]
        for facts in tensors
    ]
    if rows:
        print_table(["tensor", "kind", "dtype", "shape", "steps saved", "holds"], rows)
    else:
        console().print(one_line(" ".join(notes(trial))))
    for note in attempt_notes(trial):
        print(note)


def _list_trials(locations: list[str], as_json: bool) -> None:
    from tensortap.trials import create_trial
    from tensortap.trials.facts import counts_text, step_counts

    trials: list[dict[str, Any]] = []
    with console(stderr=True).status("Reading"):
        for location in locations:
            try:
                trial = create_trial(location)
                facts = {"status": trial.status, "steps": step_counts(trial), "tensors": len(trial.tensor_names())}
                facts["attempts"] = trial.attempts
            except TensortapError as error:  # one damaged trial must not hide the others
                facts = {"status": "unreadable", "steps": {}, "tensors": None, "attempts": None, "error": str(error)}
            trials.append({"path": location, **facts})
    if as_json:
        print_json({"trials": trials})
        return
    headers = ["trial", "status", "steps", "tensors", "attempts"]
    rows = [[one["path"], one["status"], counts_text(one["steps"]), one["tensors"], one["attempts"]] for one in trials]
    shown = None if any((one["attempts"] or 0) > 1 for one in trials) else -1
    print_table(headers[:shown], [row[:shown] for row in rows])
