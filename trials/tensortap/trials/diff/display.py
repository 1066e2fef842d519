"""A diff as sentences and tables, which a terminal, a prompt and a notebook each lay out in their own way."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensortap.trials.display import html_block, html_table, html_text
from tensortap.trials.text import printable

_GAPS_SHOWN = 5
_NAMES_SHOWN = 8
_CHANGES_SHOWN = 30


class Section(NamedTuple):
    """A heading, then a table, then sentences. Any of them may be empty."""

    heading: str = ""
    headers: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    sentences: Sequence[str] = ()


def sections(diff: Any) -> Iterator[Section]:
    """The parts of a `Diff`, in order."""
    yield Section(rows=[("A", diff.a), ("B", diff.b)])
    yield Section(diff.summary, sentences=diff.notes)
    if diff.growth:
        rows = [_gaps(series.name, series.steps, series.gaps) for series in diff.growth]
        yield Section("The widest gap, relative to the largest element", rows=rows)
    for heading, changes in (("setting", diff.settings), ("model", diff.model)):
        if changes:
            rows = [[one.section, one.name, _text(one.a), _text(one.b)] for one in changes[:_CHANGES_SHOWN]]
            more = [f"and {len(changes) - len(rows)} more, which the JSON lists"] * (len(changes) > len(rows))
            yield Section("", [heading, "", "A", "B"], rows, more)
    for label, names in (("A", diff.only_in_a), ("B", diff.only_in_b)):
        if names:
            rest = f" and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)
            yield Section(sentences=[f"Only in {label}: {', '.join(names[:_NAMES_SHOWN])}{rest}"])


def diff_text(diff: Any) -> str:
    return "\n\n".join("\n".join(_lines(section)) for section in sections(diff))


def diff_html(diff: Any) -> str:
    parts = []
    for section in sections(diff):
        if section.heading:
            parts.append(f"<p><b>{html_text(section.heading)}</b></p>")
        if section.rows:
            parts.append(html_table(section.headers, section.rows))
        parts += [f"<p>{html_text(sentence)}</p>" for sentence in section.sentences]
    return html_block(parts)


def _lines(section: Section) -> Iterator[str]:
    if section.heading:
        yield printable(section.heading)
    table = [list(map(printable, row)) for row in (section.headers, *section.rows) if row]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()
    yield from map(printable, section.sentences)


def _gaps(name: str, steps: Sequence[int], gaps: Sequence[float]) -> list[str]:
    shown = np.unique(np.linspace(0, len(steps) - 1, _GAPS_SHOWN).round().astype(int))
    cells = [f"step {steps[at]}: {gaps[at]:.2g}" for at in shown]
    return [name, *cells, *[""] * (_GAPS_SHOWN - len(cells))]


def _text(value: Any) -> str:
    """A setting's full text, since two settings may differ in their last digit."""
    return "(none)" if value is None else value if value and isinstance(value, str) else json.dumps(value)
