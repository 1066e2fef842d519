"""The settings that tell the runs of a sweep apart, each given once."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

Sections = Mapping[str, Mapping[str, Any]]
#: What the user typed. The other sections are what the script made of that.
_GIVEN = ("hyperparameter", "argument")
#: Their names need no section before them.
_NAMED_WELL = ("optimizer", "trainer", "tracker")
#: These have columns of their own.
_OUTCOMES = {("run", "status"), ("run", "steps")}
#: The other columns of the table.
_TAKEN = ("trial", "name", "path", "attempt", "status", "steps", "loss", "eval_loss", "memory", "verdict", "error")
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d+)?(e[-+]?\d{1,2})?|-?\.\d+", re.IGNORECASE)


def differing(runs: Sequence[Sections]) -> dict[str, list[Any]]:
    """Each setting's value in every run. One that only repeats another, as `lr` does `--lr`, is left out."""
    places = dict.fromkeys((section, name) for run in runs for section, names in run.items() for name in names)
    columns: dict[str, list[Any]] = {}
    for section, name in sorted(places, key=lambda place: place[0] not in _GIVEN):
        values = [_typed(run.get(section, {}).get(name), section) for run in runs]
        known = {
            json.dumps(value, default=str)
            for value, run in zip(values, runs, strict=True)
            if value is not None or _is_absence_a_choice(run, section)
        }
        label = name.lstrip("-") or name
        is_derived = section not in _GIVEN and (section == "seed" or any(map(_is_distinctive, values)))
        is_repeat = any(
            _agrees(values, other) for known_as, other in columns.items() if is_derived or known_as == label
        )
        if len(known) > 1 and not is_repeat and (section, name) not in _OUTCOMES:
            is_plain = section in (*_GIVEN, *_NAMED_WELL) and label not in (*columns, *_TAKEN)
            columns[label if is_plain else f"{section} {label}"] = values
    return columns


def _is_absence_a_choice(run: Sections, section: str) -> bool:
    """It is not in a run that crashed before it recorded the section, nor for Adam's `betas` in a run with SGD."""
    return bool(run) if section in _GIVEN else section in run and section != "optimizer"


def _is_distinctive(value: Any) -> bool:
    """Whether two settings would hardly have this value by chance, as they may a flag or a small count."""
    return value is not None and value not in range(8)


def _agrees(values: Sequence[Any], others: Sequence[Any]) -> bool:
    """Whether they are the same wherever `values` has one. A framework may keep a rate as a 32-bit float."""
    return all(
        math.isclose(one, other, rel_tol=1e-6) if type(one) is type(other) is float else one in (None, other)
        for one, other in zip(values, others, strict=True)
    )


def _typed(value: Any, section: str) -> Any:
    """A number that was typed on a command line becomes a number, so that `1e-3` equals `0.001`, and sorts."""
    if section in _GIVEN and isinstance(value, str) and _NUMBER.fullmatch(value):
        return int(value) if value.lstrip("-").isdecimal() else float(value)
    return value
