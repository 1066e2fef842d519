"""Makes one result out of those of a job's hosts, as SageMaker does."""

from __future__ import annotations

import filecmp
import os
import signal
from collections.abc import Mapping
from pathlib import Path

from tensortap.containers.contract.layout import Layout
from tensortap.containers.messages import say
from tensortap.containers.supervisor.signals import describe_exit
from tensortap.core.format.markers import END_STATUSES


def gather(layouts: Mapping[str, Layout], codes: Mapping[str, int]) -> int:
    """Moves every host's files to the first, with the verdict of the host that decides. Returns that host's exit code.

    `codes` is in the order of the hosts' ends. The first failure decides, and failing that the first stop.
    """
    if len(layouts) == 1:
        return next(iter(codes.values()))
    statuses = {host: _status(layouts[host], code) for host, code in codes.items()}
    decides = min(statuses, key=lambda host: ("failed", "stopped", "completed").index(statuses[host]))
    if statuses[decides] == "failed" and codes[decides] > 128 and not layouts[decides].verdict("failed").exists():
        layouts[decides].verdict("failed").write_text(f"The host {decides} {describe_exit(128 - codes[decides])}.")
    for host in layouts.keys() - {decides}:
        for status in END_STATUSES:
            layouts[host].verdict(status).unlink(missing_ok=True)
    (_, first), *others = layouts.items()
    for host, other in others:
        renamed = [*_move_into(other.model, first.model, host), *_move_into(other.output, first.output, host)]
        if renamed:
            listed = ", ".join(str(path.relative_to(first.root)) for path in renamed)
            say(f"{host} saved other files under the names of an earlier host's. They are kept as {listed}.")
    return codes[decides]


def _status(layout: Layout, code: int) -> str:
    if layout.verdict("stopped").exists() or (code == 128 + signal.SIGTERM and not layout.verdict("failed").exists()):
        return "stopped"
    return "failed" if code else "completed"


def _move_into(source: Path, target: Path, host: str) -> list[Path]:
    """Merges one folder into another. Returns the files that got the host in their name, as theirs was taken."""
    renamed = []
    for path in sorted(source.iterdir()):
        place = target / path.name
        if not os.path.lexists(place):
            path.rename(place)
        elif path.is_dir() and place.is_dir() and not (path.is_symlink() or place.is_symlink()):
            renamed += _move_into(path, place, host)
        elif not _is_same(path, place):
            while os.path.lexists(place):
                place = place.with_name(f"{place.stem}.{host}{place.suffix}")
            renamed.append(path.rename(place))
    return renamed


def _is_same(one: Path, other: Path) -> bool:
    if one.is_symlink() or other.is_symlink():
        return one.is_symlink() and other.is_symlink() and one.readlink() == other.readlink()
    return filecmp.cmp(one, other, shallow=False)
