"""Bars and diagrams. They are plain HTML, so they need no script and read well on a phone."""

from __future__ import annotations

import math
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from tensortap.trials.report.markup import element
from tensortap.trials.rules.charts import Bars, Cells
from tensortap.trials.words import number, percent

_MOST_BARS = 16


@dataclass(frozen=True)
class Picture:
    title: str
    rows: list[Element]

    def __bool__(self) -> bool:
        return bool(self.rows)

    def drawn(self) -> Element:
        return element("div.picture", element("p.caption", self.title), element("table", *self.rows))


def bars(title: str, measured: Bars, is_share: bool) -> Picture:
    """The bars share one linear axis, which includes 0. It is empty if the first one was not measured."""
    spans = {label: value if isinstance(value, tuple) else (0, value) for label, value in measured.items()}
    known = {label: span for label, span in spans.items() if all(map(math.isfinite, span))}
    if next(iter(spans), None) not in known:
        return Picture(title, [])
    ends = [0, is_share, *(end for span in known.values() for end in span)]
    width = max(ends) - min(ends) or 1
    words = percent if is_share else number
    rows = []
    for label, (start, end) in list(known.items())[:_MOST_BARS]:
        is_range = isinstance(measured[label], tuple) and start != end
        place = f"left: {(min(start, end) - min(ends)) / width:.2%}; width: {abs(end - start) / width:.2%}"
        rows.append(
            element(
                "tr",
                element("th", label),
                element("td.track", element("div", element("i", style=place))),
                element("td.value", f"{words(start)} to {words(end)}" if is_range else words(end)),
            )
        )
    return Picture(title, rows)


def diagram(title: str, rows: Cells) -> Picture:
    def cell(text: str, is_wrong: bool) -> Element:
        return element("td.cell.wrong" if is_wrong else "td.cell" if text else "td", text)

    drawn = [element("tr", element("th", label), *(cell(*one) for one in cells)) for label, cells in rows.items()]
    return Picture(title, drawn)
