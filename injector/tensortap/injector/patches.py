"""Replacing attributes of a framework in a way that can be undone."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any


def patch(undo: ExitStack, owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
    """Replaces an attribute that `owner` itself defines with `wrap(attribute)`, until `undo` is closed."""
    original = vars(owner)[name]
    replacement = wrap(getattr(owner, name))
    setattr(owner, name, staticmethod(replacement) if isinstance(original, staticmethod) else replacement)
    undo.callback(_restore, owner, name, vars(owner)[name], original)


def _restore(owner: Any, name: str, ours: Any, original: Any) -> None:
    """A patch that someone has made on top of ours stays, and so ours does below it."""
    if vars(owner).get(name) is ours:
        setattr(owner, name, original)
