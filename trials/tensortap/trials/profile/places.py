"""Places in a script, as the trial stores them and as messages name them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tensortap.core.stacks import Frame


def frame_of(stored: Sequence[Any] | None) -> Frame | None:
    return Frame(str(stored[0]), int(stored[1]), str(stored[2])) if stored else None


class Place(NamedTuple):
    """The script's innermost `frames`, and the library function that the first is `inside`."""

    frames: tuple[Frame, ...]
    inside: Frame | None

    @classmethod
    def of(cls, frames: Iterable[Sequence[Any]], inside: Sequence[Any] | None) -> Place:
        return cls(tuple(filter(None, map(frame_of, frames))), frame_of(inside))

    @property
    def frame(self) -> Frame:
        """The one to look at."""
        return self.frames[0] if self.frames else self.inside or Frame("unknown", 0, "<module>")

    def __str__(self) -> str:
        details = [f"inside {self.inside}"] if self.frames and self.inside else []
        details += [f"called from {caller}" for caller in self.frames[1:3]]
        return f"{self.frame} ({', '.join(details)})" if details else str(self.frame)
