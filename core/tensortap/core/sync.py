"""Finishes an upload that a job could not finish itself."""

from __future__ import annotations

import shlex
from contextlib import suppress

from tensortap.core.errors import StoreError, TrialNotFound
from tensortap.core.format import keys
from tensortap.core.stores import FolderStore, Store


def advice(spool: object, remote: str) -> str:
    return f"To upload it later: {shlex.join(['tensortap', 'sync', str(spool), remote])}"


def sync(spool: FolderStore, remote: Store) -> dict[str, int]:
    """Copies what the remote lacks, and returns the sizes of those objects. The spool is left as it is.

    The order is the uploader's, so the copy is a valid trial at any moment and this can be run again after a failure.
    """
    here = spool.list("")
    listings = keys.in_copy_order(keys.parse_index(here))
    if not listings:
        raise TrialNotFound(f"There is no trial at {spool.location}. Give the folder that the job's message named.")
    there = remote.list("")
    data = [key for key in here if not key.startswith(f"{keys.INDEX}/")]
    index = [key for listing in listings for key in listing.current_keys()]
    copied = {key: here[key] for key in (*data, *index) if there.get(key) != here[key]}
    for key in copied:
        remote.put_file(key, spool.path(key))
    ours = {listing.stream for listing in listings}
    for listing in keys.parse_index({*there, *copied}):
        for key in listing.superseded if listing.stream in ours else ():
            with suppress(StoreError):  # readers pass over it
                remote.delete(key)
    return copied
