"""Adds up samples of stacks, by phase and by the script's line."""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple

from tensortap.core.stacks import Frame, Summary

#: What a stack shows of these counts in whichever phase was timed. The first that it shows is its phase.
_ANYWHERE = ("compile", "communication", "checkpoint")
#: These count only in the time that no patch has claimed, which under Keras and MXNet is all of it.
_UNCLAIMED = ("evaluation", "data", "backward", "update", "forward", "compute", "tensortap", "copy", "device_wait")
_STORED = frozenset(("sleep", "import", "download", "network", "evaluation", "person"))
_MOST_SITES = 2000
_MOST_STORED = {"training": 16, "thread": 4, "loader": 6}


def phase_of(timed: str, summary: Summary) -> str:
    for phase in (*_ANYWHERE, *(_UNCLAIMED if timed == "script" else ())):
        if phase in summary.activities:
            return phase
    return timed


class Site(NamedTuple):
    source: str
    phase: str
    frames: tuple[Frame, ...]
    activities: tuple[str, ...]


class Samples:
    """The samples of some steps. `seconds` is by the timed phase and the phase that the stack showed."""

    def __init__(self) -> None:
        self.seconds: dict[tuple[str, str], float] = {}
        self._sites: dict[tuple[Site, Frame | None], float] = {}

    def add(self, source: str, timed: str, summary: Summary, seconds: float) -> None:
        phase = phase_of(timed, summary) if source == "training" else "data"
        if source == "training":
            self.seconds[timed, phase] = self.seconds.get((timed, phase), 0) + seconds
        key = Site(source, phase, summary.frames, tuple(sorted(summary.activities & _STORED))), summary.inside
        if key in self._sites or len(self._sites) < _MOST_SITES:
            self._sites[key] = self._sites.get(key, 0) + seconds

    def take(self, other: Samples) -> None:
        """Moves the other's samples here."""
        for phases, seconds in other.seconds.items():
            self.seconds[phases] = self.seconds.get(phases, 0) + seconds
        for key, seconds in other._sites.items():
            self._sites[key] = self._sites.get(key, 0) + seconds
        other.seconds.clear()
        other._sites.clear()

    def stored_seconds(self) -> dict[str, dict[str, float]]:
        stored: dict[str, dict[str, float]] = {}
        for (timed, phase), seconds in self.seconds.items():
            stored.setdefault(timed, {})[phase] = round(seconds, 4)
        return stored

    def stored_sites(self) -> list[dict[str, Any]]:
        """The commonest sites of each source, each with the library function that it was most often inside."""
        by_site: dict[Site, dict[Frame | None, float]] = {}
        for (site, inside), seconds in self._sites.items():
            by_site.setdefault(site, {})[inside] = seconds
        counts: Counter[str] = Counter()
        stored = []
        for site, insides in sorted(by_site.items(), key=lambda item: -sum(item[1].values())):
            counts[site.source] += 1
            if counts[site.source] <= _MOST_STORED[site.source]:
                inside = max(insides, key=insides.__getitem__)
                stored.append({**site._asdict(), "inside": inside, "seconds": round(sum(insides.values()), 4)})
        return stored
