"""Puts the best run first."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tensortap.core.errors import ConfigError, did_you_mean
from tensortap.trials.logged import is_higher_better
from tensortap.trials.sweep.rows import Row
from tensortap.trials.text import by_numbers
from tensortap.trials.words import joined

_RESULTS = ("eval_loss", "loss", "step_time", "memory", "gpu_memory")


def ranked(rows: Sequence[Row], by: str | None, ascending: bool | None) -> tuple[tuple[Row, ...], str, bool]:
    """The rows in order, what they are ranked by, and whether the lowest is first. Those without a number go last."""
    columns = _columns(rows)
    by = _named(by, list(columns)) if by is not None else "eval_loss" if "eval_loss" in columns else "loss"
    values = columns.get(by, [None] * len(rows))
    if ascending is None:
        is_metric = any(by in row.results.metrics for row in rows)
        ascending = by in _RESULTS or not is_metric or is_higher_better(by) is False
    is_numeric = all(isinstance(value, int | float | None) for value in values)
    known = [(row, value) for row, value in zip(rows, values, strict=True) if _is_known(value)]
    known.sort(key=lambda pair: pair[1] if is_numeric else by_numbers(str(pair[1])), reverse=not ascending)
    rest = [row for row, value in zip(rows, values, strict=True) if not _is_known(value)]
    rest.sort(key=lambda row: (row.results.loss or 0) if _is_known(row.results.loss) else math.inf)
    return (*(row for row, _ in known), *rest), by, ascending


def _is_known(value: Any) -> bool:
    return math.isfinite(value) if isinstance(value, float) else value is not None


def _columns(rows: Sequence[Row]) -> dict[str, list[Any]]:
    """All that the rows can be ranked by."""
    results = {name: [getattr(row.results, name) for row in rows] for name in _RESULTS}
    columns = {name: values for name, values in results.items() if any(value is not None for value in values)}
    columns["steps"] = [row.steps for row in rows]
    for members in ([row.results.metrics for row in rows], [row.settings for row in rows]):
        for name in dict.fromkeys(name for one in members for name in one):
            columns.setdefault(name, [one.get(name) for one in members])
    return columns


def _named(given: str, names: Sequence[str]) -> str:
    """The name may be that of the metric's tensor, or any part that only one name has."""
    word = given.strip().removeprefix("scalar/").lstrip("-")
    matches = [name for name in names if name == word] or [name for name in names if word.lower() == name.lower()]
    matches = matches or [name for name in names if word and word.lower() in name.lower()]
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise ConfigError(f"{given!r} is part of {joined(matches)}. Rank by one of those.")
    raise ConfigError(f"No run has {given!r} to rank by.{did_you_mean(word, names)} They have {joined(names)}.")
