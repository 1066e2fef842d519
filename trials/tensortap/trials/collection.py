"""A collection, as a trial recorded it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tensortap.trials.view import View


@dataclass(frozen=True)
class SavedCollection:
    """`save_config` has each mode's schedule, by the mode's name."""

    name: str
    tensor_names: frozenset[str]
    include_regex: tuple[str, ...]
    reductions: tuple[str, ...]
    save_config: Mapping[str, Mapping[str, Any]]


def saved_collections(view: View) -> dict[str, SavedCollection]:
    started = next((worker.listing.stream for worker in view.workers if worker.listing.started), None)
    configured = view.marker(started.start_key).get("collections", []) if started else []
    members: dict[str, set[str]] = {entry["name"]: set() for entry in configured}
    for name, listed in view.catalogue.items():
        for collection in listed.collections:
            members.setdefault(collection, set()).add(name)
    entries = {entry["name"]: entry for entry in reversed(configured)}
    return {
        name: SavedCollection(
            name,
            frozenset(names),
            tuple(entries.get(name, {}).get("include_regex", ())),
            tuple(entries.get(name, {}).get("reductions", ())),
            entries.get(name, {}).get("save_config", {}),
        )
        for name, names in members.items()
    }
