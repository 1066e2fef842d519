"""Numbers and names as findings write them."""

from __future__ import annotations

from collections.abc import Sequence

_MOST_LISTED = 4


def number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e6 else f"{value:.3g}"


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.1 else f"{100 * share:.2g}%"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Sequence[str], total: int = 0) -> str:
    """`total` is how many there are, if `names` has only the first few."""
    shown = list(names[:_MOST_LISTED])
    more = max(total, len(names)) - len(shown)
    return ", ".join(shown) + (f" and {more} more" if more else "")


def joined(parts: Sequence[str]) -> str:
    """All of them, as in "a, b and c"."""
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))


def duration(seconds: float) -> str:
    for unit, length in (("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= length:
            return f"{number(seconds / length)} {unit}"
    return f"{number(seconds / 1e-3)} ms"


def size_text(count: float) -> str:
    """A number of bytes."""
    unit, name = next((one for one in ((1e9, "GB"), (1e6, "MB")) if count >= one[0]), (1e3, "kB"))
    return f"{number(count / unit)} {name}"


def as_layer(name: str) -> str:
    """The layers of a sequential model are only numbered, which in a sentence would read as a count."""
    return f"layer {name}" if name.isdecimal() else name
