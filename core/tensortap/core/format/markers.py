"""The small objects that say that a stream has started, is alive, and how it ended."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping
from typing import Any

from tensortap.core.errors import FormatError, NewerFormat
from tensortap.core.format import VERSION, limits
from tensortap.core.format.keys import Stream
from tensortap.core.stores import Readable, Store

BEAT_SECONDS = 5.0
#: A stream with no end marker that has been silent for this long reads as lost.
LOST_AFTER_SECONDS = 45.0
END_STATUSES = ("completed", "failed", "stopped")
_LATEST = 1e11
#: The types of the members that readers rely on.
_MEMBERS: Mapping[str, Any] = {
    "time": int | float,
    **dict.fromkeys(("status", "reason", "script"), str),
    **dict.fromkeys(("versions", "options"), dict),
    **dict.fromkeys(("collections", "rules"), list),
}
_COLLECTION = {"name": str, "include_regex": list, "reductions": list, "save_config": dict}


def check_version(document: Any, place: str) -> dict[str, Any]:
    if not isinstance(document, dict) or not isinstance(document.get("format"), int):
        raise FormatError(f"{place} was not written by tensortap. Move it out of the trial.")
    if document["format"] > VERSION:
        raise NewerFormat(f"{place} uses format {document['format']}, newer than {VERSION}. Upgrade tensortap.")
    return document


def read_marker(store: Readable, key: str) -> dict[str, Any]:
    place = f"{store.location}/{key}"
    try:
        text = store.read(key, 0, limits.MARKER_BYTES + 1)
        marker = check_version(limits.shallow(limits.parse_json(text, limits.MARKER_BYTES)), place)
        limits.check_members(marker, _MEMBERS)
        if not 0 <= marker.setdefault("time", 0) < _LATEST:
            raise ValueError("it has no proper time")
        for collection in marker.get("collections", ()):
            limits.check_members(collection, _COLLECTION, "name")
        return marker
    except ValueError as error:
        raise FormatError(f"{place} is damaged: {error}. Restore it from a copy, or delete it.") from None


class Markers:
    """Writes one stream's markers."""

    def __init__(self, store: Store, stream: Stream) -> None:
        self._store, self._stream = store, stream
        self._beat: str | None = None
        self._beaten = time.monotonic()

    def start(self, facts: Mapping[str, Any]) -> None:
        self._put(self._stream.start_key, facts)

    def beat(self) -> None:
        """Call often; it writes every `BEAT_SECONDS`."""
        if time.monotonic() - self._beaten >= BEAT_SECONDS:
            self._beaten, key = time.monotonic(), self._stream.beat_key()
            self._store.put(key, b"")
            self._replace_beat(key)

    def end(self, status: str, reason: str = "", **facts: Any) -> None:
        self._put(self._stream.end_key, {"status": status, "reason": reason, **facts})
        self._replace_beat(None)

    def _replace_beat(self, key: str | None) -> None:
        old, self._beat = self._beat, key
        if old:
            self._store.delete(old)

    def _put(self, key: str, facts: Mapping[str, Any]) -> None:
        self._store.put(key, json.dumps({"format": VERSION, "time": time.time(), **facts}, default=str).encode())
