"""Tables for people and JSON for programs."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_UNLIMITED_WIDTH = 10_000


def console(stderr: bool = False) -> Console:
    """Names come from users' scripts, so nothing is read as markup. Lines that go to a pipe are not wrapped."""
    made = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not made.is_terminal:
        made.width = _UNLIMITED_WIDTH
    return made


def cell(value: Any) -> str:
    if value is None:
        return ""
    text = f"{value:.5g}" if isinstance(value, float) else str(value)
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[Any]], numbers: bool = False) -> None:
    """A table with no `headers` is a list of names and values."""
    table = Table(box=None, pad_edge=False, show_header=bool(headers))
    for header in headers:
        table.add_column(Text(cell(header)), overflow="fold", justify="right" if numbers else "left")
    for row in rows:
        table.add_row(*(Text(cell(value), overflow="fold") for value in row))
    console().print(table)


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
