"""A profile as tables of text, for the command line and the report."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tensortap.trials.profile.memory import KINDS
from tensortap.trials.profile.summary import Profile
from tensortap.trials.profile.timing import PHASE_NAMES
from tensortap.trials.words import duration, percent, size_text

Worker = Mapping[str, Any]
#: Of more workers than this, those that wait least for the others are shown.
_MOST_WORKERS = 6
_MOST_FUNCTIONS = 12
_SMALLEST_SHARE = 0.01
_SOURCES = {"loader": "in a loader's process", "thread": "in another thread"}


class Table(NamedTuple):
    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]


def tables_of(profile: Profile) -> list[Table]:
    """Those that have any rows."""
    busiest = sorted(profile.workers, key=lambda one: one["phases"].get("communication", {}).get("share", 0))
    workers = [worker for worker in profile.workers if worker in busiest[:_MOST_WORKERS]]
    names = [worker["worker"] for worker in workers]
    some = f", on the {len(workers)} of {len(busiest)} workers that wait least" * (len(workers) < len(busiest))
    clock = ", by the device's clock" * any(worker["clock"] == "device" for worker in workers)
    tables = [
        Table(f"A step's time{clock}{some}", ["phase", *names], list(_phases(workers))),
        Table("The hottest functions", ["share", "phase", "function", "worker"], _functions(workers, "functions")),
        Table("Before the first step ended", ["share", "phase", "function", "worker"], _slow_starts(workers)),
        Table("Memory", ["kind", *names], list(_memory(workers))),
        Table("What holds it", ["variable", "size", "added to at", "worker"], list(_holders(workers))),
        Table("Compiled again", ["function", "times", "last reason", "worker"], list(_recompilations(workers))),
    ]
    if len(workers) == 1:
        tables = [_without_worker(table) if table.headers[-1] == "worker" else table for table in tables]
    return [table for table in tables if table.rows]


def _without_worker(table: Table) -> Table:
    return Table(table.title, table.headers[:-1], [row[:-1] for row in table.rows])


def _phases(workers: Sequence[Worker]) -> Iterator[list[str]]:
    for phase, name in PHASE_NAMES.items():
        found = [worker["phases"].get(phase) for worker in workers]
        if any(found):
            yield [
                name,
                *(f"{duration(one['step_seconds'])} ({percent(one['share'])})" if one else "" for one in found),
            ]
    yield ["whole step", *(duration(one["step_seconds"]) if one["step_seconds"] else "" for one in workers)]
    yield ["steps", *(f"{one['steps']:,}" for one in workers)]
    yield ["start and first step", *(duration(one["start_seconds"]) for one in workers)]
    yield ["after the last step", *(duration(max(one["end_seconds"], 0)) for one in workers)]


def _functions(workers: Sequence[Worker], member: str) -> list[list[str]]:
    found = [(one, worker["worker"]) for worker in workers for one in worker[member] if one["share"] >= _SMALLEST_SHARE]
    rows = []
    for one, worker in sorted(found, key=lambda pair: -pair[0]["share"])[:_MOST_FUNCTIONS]:
        name = one["place"] if one["function"] == "<module>" else f"{one['function']} at {one['place']}"
        inside = f", inside {one['inside']}" if one["inside"] else ""
        phase = _SOURCES.get(one["source"], PHASE_NAMES.get(one["phase"], one["phase"]))
        rows.append([percent(one["share"]), phase, f"{name}{inside}", worker])
    return rows


def _slow_starts(workers: Sequence[Worker]) -> list[list[str]]:
    slow = [one for one in workers if one["start_seconds"] > (one["step_seconds"] or 0) * one["steps"] / 2]
    return _functions(slow, "start_functions")


def _memory(workers: Sequence[Worker]) -> Iterator[list[str]]:
    def text(use: Mapping[str, float] | None) -> str:
        growth = f", growing by {size_text(use['growth_per_step'])} a step" if use and use["growth_per_step"] else ""
        return f"at most {size_text(use['peak_bytes'])}{growth}" if use else ""

    for kind in KINDS:
        if any(found := [worker["memory"].get(kind) for worker in workers]):
            yield [kind, *map(text, found)]


def _holders(workers: Sequence[Worker]) -> Iterator[list[str]]:
    for worker in workers:
        largest = max((one["bytes"] for one in worker["holders"]), default=0)
        for one in worker["holders"]:
            if one["grows"] or one["bytes"] >= _SMALLEST_SHARE * largest:
                size = size_text(one["bytes"]) + ", growing" * one["grows"]
                yield [one["name"], size, one["place"] or "", worker["worker"]]


def _recompilations(workers: Sequence[Worker]) -> Iterator[list[str]]:
    for worker in workers:
        for one in worker["recompilations"]:
            yield [one["function"], str(one["count"]), one["reason"], worker["worker"]]
