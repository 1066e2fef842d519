"""The commands' shared options and output: tables for people and JSON for programs."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.cells import cell_len
from rich.console import Console

from tensortap.core.terminal import printable

if TYPE_CHECKING:
    from tensortap.trials import Trial

AttemptOption = Annotated[
    int | None, typer.Option(metavar="N", help="Which run or fresh model in the trial, from 0. Default: the last.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]
_UNLIMITED_WIDTH = 10_000


def console(stderr: bool = False) -> Console:
    """Names come from users' scripts, so nothing is read as markup. Lines that go to a pipe are not wrapped."""
    made = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not made.is_terminal:
        made.width = _UNLIMITED_WIDTH
    return made


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int], None]]:
    """A bar on a terminal's stderr, which is gone afterwards. It is given how much is done, and of how much."""
    from rich import progress

    screen = console(stderr=True)
    columns = title, progress.BarColumn(), progress.TaskProgressColumn(), progress.TimeElapsedColumn()
    with progress.Progress(*columns, console=screen, transient=True, disable=not screen.is_terminal) as bar:
        task = bar.add_task(title, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def cell(value: Any) -> str:
    if value is None:
        return ""
    text = f"{value:.5g}" if isinstance(value, float) else str(value)
    return printable(text, keep="\n\t")


def one_line(text: str) -> str:
    """Users' text, which may not begin a line of its own that would pass for ours."""
    return cell(text).replace("\n", "\\n").replace("\t", " ")


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[Any]], numbers: bool = False, split: bool = False
) -> None:
    """No cell is cut or folded, so names can be copied. With no `headers`, it is a list of names and values.

    With `split`, and for a table of `numbers`, one that is too wide is printed in parts, each with the first column.
    """
    screen = console()
    lines = [[one_line(cell(value)) for value in row] for row in ([headers, *rows] if headers else rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    parts = [[0]]
    for column in range(1, len(widths)):
        is_too_wide = sum(widths[one] + 2 for one in parts[-1]) + widths[column] > screen.width
        if (numbers or split) and parts[-1][1:] and is_too_wide:
            parts.append([0])
        parts[-1].append(column)

    def padded(line: list[str], column: int) -> str:
        padding = " " * (widths[column] - cell_len(line[column]))
        return padding + line[column] if numbers else line[column] + padding

    for part in parts:
        texts = ["  ".join(padded(line, column) for column in part).rstrip() for line in lines]
        if part is not parts[0]:
            screen.print()
        if headers:
            screen.print(texts.pop(0), style="bold", soft_wrap=True)
        if texts:
            print("\n".join(texts), flush=True)


def print_json(document: Any) -> None:
    print(json.dumps(_strict(document), indent=2, allow_nan=False, default=str))


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity. They become the strings that Python's `float` and JavaScript's `Number` read."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _strict(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(member) for member in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def open_attempt(path: str, attempt: int | None) -> Trial:
    from tensortap.trials import create_trial

    return create_trial(path, attempt=-1 if attempt is None else attempt)


def attempt_notes(trial: Trial) -> list[str]:
    """A line that says which attempt is meant, if there are several."""
    if trial.attempts == 1:
        return []
    return [f"This is attempt {trial.attempt} of {trial.attempts}, counted from 0. --attempt N reads another."]
