"""HTML as a tree. Whatever is given as a string becomes text, so nothing from a trial can become markup."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from xml.etree.ElementTree import Element

from tensortap.core.secrets import Secrets, kept_names
from tensortap.trials.text import printable

_MOST_ROWS = 200
_LONGEST_CELL = 500
_LONGEST_TEXT = 2000
Child = Element | str | None


class Cleaner:
    """Makes a text fit to be mailed: no credentials, no control characters, and not too long."""

    def __init__(self, *metadata: Mapping[str, Any]) -> None:
        """A trial's `metadata` may still have secrets, which its other text may then repeat."""
        self._secrets = Secrets(os.environ, set().union(*map(kept_names, metadata)))
        for one in metadata:
            self._secrets.conceal_metadata(one)

    def __call__(self, text: str, longest: int = _LONGEST_TEXT) -> str:
        return _shortened(printable(self._secrets.scrub(text[: 4 * _LONGEST_TEXT]).replace("\n", " ")), longest)

    def tree(self, root: Element) -> Element:
        for cell in root.iter("td"):
            cell.text = cell.text and self(cell.text, _LONGEST_CELL)
        for node in root.iter():
            node.text = node.text and self(node.text)
            node.tail = node.tail and self(node.tail)
        return root


def _shortened(text: str, longest: int) -> str:
    return text if len(text) <= longest else f"{text[: longest // 2]}…{text[-longest // 2 + 1 :]}"


def element(tag: str, *children: Child, **attributes: str) -> Element:
    """`tag` may have classes, as in `p.note.wide`. Attributes are ours alone: they never hold a trial's text."""
    name, *classes = tag.split(".")
    node = Element(name, {key.replace("_", "-"): value for key, value in attributes.items()})
    if classes:
        node.set("class", " ".join(classes))
    for child in children:
        if isinstance(child, Element):
            node.append(child)
        elif child and len(node):
            node[-1].tail = (node[-1].tail or "") + child
        elif child:
            node.text = (node.text or "") + child
    return node


def table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> Element:
    rows = list(rows)
    head = [element("tr", *(element("th", text) for text in headers))] if any(headers) else []
    body = [element("tr", *(element("td", text) for text in row)) for row in rows[:_MOST_ROWS]]
    if len(rows) > _MOST_ROWS:
        body.append(element("tr", element("td", f"and {len(rows) - _MOST_ROWS:,} more", colspan=str(len(rows[0])))))
    return element("table", *head, *body)
