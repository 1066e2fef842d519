"""Finds the trials in a folder or under an s3:// path."""

from __future__ import annotations

from tensortap.core.errors import TrialNotFound
from tensortap.core.format import keys
from tensortap.core.stores import Store
from tensortap.trials.reader.cache import in_parallel
from tensortap.trials.reader.index import holds_trial

_DEPTH = 4


def find_trials(root: Store) -> list[Store]:
    """The trials at or below a place, sorted by path. Raises `TrialNotFound` if there is none."""
    found = []
    level = [root]
    for _ in range(_DEPTH + 1):
        below = in_parallel(_folders_to_search, level, root)
        found += [store for store, folders in zip(level, below, strict=True) if folders is None]
        level = [store.below(name) for store, folders in zip(level, below, strict=True) for name in folders or ()]
    if not found:
        raise TrialNotFound(
            f"There is no trial at or below {root.location}. Check the path, or make one: tensortap run."
        )
    return sorted(found, key=lambda store: store.location.split("/"))


def _folders_to_search(store: Store) -> list[str] | None:
    """None if the place is a trial itself."""
    folders = store.folders()
    if {keys.INDEX, "collections"}.intersection(folders) and holds_trial(store):
        return None
    return [name for name in folders if name and not name.startswith(".")]
