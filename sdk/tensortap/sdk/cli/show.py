from __future__ import annotations

import dataclasses
import shlex
import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import typer

from tensortap.containers.messages import say
from tensortap.core.errors import ConfigError, FormatError
from tensortap.core.modes import ModeKeys
from tensortap.core.statistics import HISTOGRAM
from tensortap.sdk.cli.output import (
    AttemptOption,
    JsonOption,
    attempt_notes,
    console,
    one_line,
    open_attempt,
    print_json,
    print_table,
    progress_bar,
)

if TYPE_CHECKING:
    from tensortap.trials import Trial
    from tensortap.trials.diagnosis import OnProgress

_OF_VALUES = ("min", "max", "mean", "std", "l2", "nan_count", "inf_count")
_ROWS = 40
_FINDINGS = 3
_LONGEST_MESSAGE = 160


def show(
    path: Annotated[str, typer.Argument(metavar="TRIAL", help="A folder or an s3:// path.")],
    tensor: Annotated[str | None, typer.Argument(help="A name from `tensortap ls TRIAL`, or a part of one.")] = None,
    mode: Annotated[str | None, typer.Option(help="train, eval, predict or global. Default: the first saved.")] = None,
    worker: Annotated[str | None, typer.Option(help="Default: the first worker.")] = None,
    statistic: Annotated[list[str] | None, typer.Option(help="Show only this statistic. Repeatable.")] = None,
    every_step: Annotated[bool, typer.Option("--all", help=f"Show every saved step, not {_ROWS} of them.")] = False,
    attempt: AttemptOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show how a run turned out, or show one tensor's statistics by step."""
    if mode and mode.upper() not in ModeKeys.__members__:
        raise ConfigError(f"--mode is {mode!r}. Use train, eval, predict or global.")
    if tensor is None and (mode or worker or statistic):
        raise ConfigError("--mode, --worker and --statistic apply to one tensor. Name it after the trial.")
    with progress_bar("Reading") as on_progress:
        trial = open_attempt(path, attempt)
        if tensor is None:
            facts = _summary(trial, on_progress)
        else:
            facts = _by_step(trial, _full_name(trial, tensor), mode, worker, statistic)
    if as_json:
        print_json(facts)
    elif tensor is None:
        _print_summary(trial, facts)
    else:
        _print_by_step(facts, every_step)
    for note in [] if as_json else attempt_notes(trial):
        print(note)


def _summary(trial: Trial, on_progress: OnProgress) -> dict[str, Any]:
    from tensortap.trials import diagnose
    from tensortap.trials.analysis.losses import loss_facts
    from tensortap.trials.facts import trial_facts
    from tensortap.trials.results import Results, curves_of, results_of

    diagnosis = diagnose(trial, on_progress=on_progress)
    try:
        results = results_of(trial, curves_of(trial))
    except FormatError as error:
        say(f"The run's results are left out. {error}")
        results = Results()
    return {
        **trial_facts(trial),
        **dataclasses.asdict(results),
        "verdict": diagnosis.label,
        "summary": diagnosis.summary(trial.status),
        "findings": diagnosis.to_json()["findings"],
        "losses": loss_facts(trial),
        "attempt": trial.attempt,
        "attempts": trial.attempts,
    }


def _print_summary(trial: Trial, facts: dict[str, Any]) -> None:
    from tensortap.trials.facts import LOSS_HEADERS, summary_rows

    rows = summary_rows(trial.with_health_record(), facts)
    details = [row for row in rows if row[0] in ("workers", "tensors", "gap")]
    print_table([], [*(row for row in rows if row not in details), *_outcome_rows(facts), *details])
    if facts["losses"]:
        console().print()
        print_table(LOSS_HEADERS, [list(loss.values()) for loss in facts["losses"]])
    if any(loss["mode"] == "eval" for loss in facts["losses"]):
        print("In eval, each value is the mean over a pass.")


def _outcome_rows(facts: dict[str, Any]) -> Iterator[tuple[str, str]]:
    from tensortap.trials.results import telling_metrics
    from tensortap.trials.words import duration, listed, number, size_text

    if facts["loss"] is not None:
        yield "loss", f"{facts['loss']:.4g}, smoothed over the last steps"
    if facts["eval_loss"] is not None:
        yield "evaluation", f"{facts['eval_loss']:.4g}, the mean loss of the last pass"
    if metrics := [f"{name} {facts['metrics'][name]:.4g}" for name in telling_metrics(facts["metrics"])]:
        yield "metrics", listed(metrics)
    if facts["step_time"]:
        yield "speed", f"{number(1 / facts['step_time'])} steps/s, {duration(facts['step_time'])} a step"
    if facts["memory"]:
        on_gpu = f", and {size_text(facts['gpu_memory'])} on a GPU" if facts["gpu_memory"] else ""
        yield "memory", f"{size_text(facts['memory'])} at most{on_gpu}"
    yield "verdict", facts["summary"]
    for finding in facts["findings"][:_FINDINGS]:
        step = "" if finding["step"] is None else f" at step {finding['step']}"
        yield finding["severity"], f"{finding['rule']}{step}: {textwrap.shorten(finding['message'], _LONGEST_MESSAGE)}"
    if facts["findings"]:
        yield "", f"For all findings and their fixes: tensortap diagnose {shlex.quote(facts['path'])}"


def _full_name(trial: Trial, part: str) -> str:
    """The one name that has all words of `part`. Case counts only if `part` has a capital letter."""
    from tensortap.trials.words import listed

    whole = trial.with_health_record()
    names = whole.tensor_names()
    for name in (part, f"scalar/{part}"):
        if name in names:
            return name
    words = part.split()
    matches = [
        name for name in names if words and all(one in (name.lower() if part.islower() else name) for one in words)
    ]
    # A weight's name is also part of its gradient's, and a loss's terms and inputs are named like it.
    plainest = [name for name in matches if all(other.endswith(name) for other in matches)]
    objectives = [name for name in matches if part == "loss" and whole.tensor(name).info.objective]
    if len(chosen := plainest or objectives) == 1:
        return chosen[0]
    if matches:
        raise ConfigError(
            f"{part!r} is part of {len(matches)} names: {listed(matches)}. Give more of the one you mean."
        )
    return part


def _by_step(trial: Trial, name: str, mode: str | None, worker: str | None, asked: list[str] | None) -> dict[str, Any]:
    from tensortap.trials.facts import modes_of, tensor_facts

    tensor = trial.tensor(name)
    facts = tensor_facts(trial, name)
    chosen = ModeKeys[mode.upper()] if mode else modes_of(tensor)[0]
    statistics = asked or [one for one in tensor.statistics if one != HISTOGRAM]
    if not statistics and tensor.has_values:
        statistics = list(filter(tensor.has_statistic, ["value"] if tensor.is_scalar else _OF_VALUES))
    columns = {}
    for one in statistics:
        steps, values = tensor.series(one, mode=chosen, worker=worker)
        columns[one] = dict(zip(steps.tolist(), values.tolist(), strict=True))
    all_steps = sorted(set().union(*columns.values())) if columns else tensor.steps(chosen)
    series = {one: [column.get(step) for step in all_steps] for one, column in columns.items()}
    return {**facts, "mode": chosen.name.lower(), "steps": all_steps, "series": series}


def _print_by_step(facts: dict[str, Any], every_step: bool) -> None:
    rows = list(zip(facts["steps"], *facts["series"].values(), strict=True))
    heading = f"{facts['name']}: {facts['kind']}, {facts['dtype']}, {facts['shape']}, {len(rows)} {facts['mode']} steps"
    if len(rows) > _ROWS and not every_step:
        heading += f" ({_ROWS} are shown; --all shows the rest)"
        rows = [rows[round(place)] for place in np.linspace(0, len(rows) - 1, _ROWS)]
    console().print(one_line(heading))
    print_table(["step", *facts["series"]], rows, numbers=True)
