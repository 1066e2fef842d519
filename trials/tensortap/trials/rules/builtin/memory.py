"""Memory that keeps growing or has run out, and what holds it."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence

from tensortap.trials.analysis.record import Record
from tensortap.trials.facts import shown_reason
from tensortap.trials.profile.memory import KINDS, Growth, Holder, MemoryUse
from tensortap.trials.profile.standing import Standings
from tensortap.trials.profile.timing import require_timings
from tensortap.trials.rules import charts
from tensortap.trials.rules.builtin import base
from tensortap.trials.rules.builtin.base import rule
from tensortap.trials.rules.finding import Finding
from tensortap.trials.words import counted, joined, size_text

_MB = 1e6
#: The least growth that is reported: if a variable explains it, and if none does.
_EXPLAINED_BYTES = 48 * _MB
_UNEXPLAINED_BYTES = 256 * _MB
_MEANT_TO_FILL = re.compile("replay|buffer|bank", re.IGNORECASE)
_KILLED = re.compile("for lack of memory")
_SHOWN = 3


def _sizes(record: Record, finding: Finding) -> charts.Bars:
    uses = (MemoryUse(record.trial, worker) for worker in record.trial.workers())
    return {holder.name: holder.size / _MB for holder in max((use.holders for use in uses), key=len)[:6]}


_CHARTS = charts.RunChart.MEMORY, charts.Measures("What holds the memory, MB", _sizes)


def _held(holder: Holder) -> str:
    items = f" in {counted(holder.items, 'item')}" * bool(holder.items)
    graphs = ", with their autograd graphs" * holder.graphs
    added = f", added to in {holder.frame}" if holder.frame else ""
    return f"{holder.name} ({size_text(holder.size)}{items}{graphs}{added})"


def _fix(holder: Holder | None) -> str:
    if holder is None:
        return "Look at what the step hands to libraries: figures that are not closed, caches, and C extensions."
    if holder.graphs:
        return "Keep value.item() or value.detach() there instead of the tensor, and evaluate under torch.no_grad()."
    return "Keep less there: a summary, only the latest items, or files."


def _on(record: Record, use: MemoryUse) -> str:
    return f" on {use.worker}" * (record.trial.num_workers > 1)


@rule(order=304, family=base.SPEED, applies_to="job", charts=_CHARTS)
def memory_leak(record: Record) -> Iterator[Finding]:
    """Memory grows through the whole run, unlike in a warm-up or while a cache fills."""
    for timing in require_timings(record):
        use = MemoryUse(record.trial, timing.worker)
        growths = sorted(use.growths(), key=lambda growth: growth.first - growth.last)
        if finding := next(filter(None, (_leak(record, use, growth) for growth in growths)), None):
            yield finding
            return


def _leak(record: Record, use: MemoryUse, growth: Growth) -> Finding | None:
    grown = growth.per_step * (growth.last_step - growth.first_step)
    growing = [holder for holder in use.holders if holder.grows] if growth.kind != "loaders" else []
    holder = next((one for one in growing if one.size >= grown / 10 or (one.graphs and one.items > 100)), None)
    steps_left = use.steps_left(growth)
    if grown < (_EXPLAINED_BYTES if holder else _UNEXPLAINED_BYTES):
        return None
    if holder and holder.most_items and holder.most_items * holder.size / holder.items < steps_left * growth.per_step:
        return None  # it has a bound, and that fits
    left = "" if math.isnan(steps_left) else f" At that rate it runs out in {counted(round(steps_left), 'more step')}."
    if holder and use.search:
        others = [_held(one) for one in growing if one.graphs and one.frame != holder.frame]
        cause = f"At step {use.search.step} it was kept alive by {_held(holder)}."
        cause += f" Also growing: {joined(others[:_SHOWN])}." * bool(others)
    elif growth.kind == "loaders":
        cause = "The data set keeps what it loads, or its Python objects are copied as the processes touch them."
    else:
        cause = "No variable of the script's holds it."
    name = holder.name if holder and not holder.graphs else ""
    may_fill = _MEANT_TO_FILL.search(name) or (record.is_live and "cache" in name.lower())
    return Finding(
        f"{KINDS[growth.kind]} grows by {size_text(growth.per_step)} a step{_on(record, use)}, from "
        f"{size_text(growth.first)} at step {growth.first_step} to {size_text(growth.last)} at step "
        f"{growth.last_step}.{left} {cause}",
        _fix(holder),
        where=str(holder.frame or holder.name) if holder else "",
        severity="note" if may_fill else "warning",
    )


@rule(order=276, family=base.SPEED, applies_to="job", charts=_CHARTS, explains={"memory_leak", "run_ended_badly"})
def out_of_memory(record: Record) -> Iterator[Finding]:
    """The job ended for lack of memory."""
    status = record.trial.status
    if status not in ("failed", "lost"):
        return
    uses = [MemoryUse(record.trial, worker) for worker in record.trial.workers()]
    raised = [use for use in uses if use.search and use.search.error]
    killed = bool(_KILLED.search(shown_reason(record.trial)))
    # With no supervisor to see the kill, it shows only in how little was left.
    full = [use for use in uses if status == "lost" and use.search and use.search.free_host < use.search.host / 2]
    if not uses or not (raised or killed or full):
        return
    use = max(raised or full or uses, key=lambda one: one.peak("host"))
    what = "ran out" if raised or killed else "has probably run out"
    holders: Sequence[Holder] = sorted(use.holders, key=lambda holder: (-holder.size, not holder.grows))
    holders = [holder for holder in holders if holder.size >= holders[0].size / 20][:_SHOWN]
    steps = record.trial.step_count(record.mode)
    if holders and use.search:
        used = max(use.search.host if math.isnan(use.search.device) else use.search.device, holders[0].size)
        held = joined([_held(holder) for holder in holders])
        cause = f"At step {use.search.step}, of {size_text(used)} in use, the most was held by {held}."
    else:
        peak = "" if math.isnan(use.peak("host")) else f", at {size_text(use.peak('host'))}"
        cause = f"It had not been growing from step to step{peak}, so it went all at once."
    standing = Standings(record.trial).by_worker.get(use.worker)
    failed = (
        f" The allocation that failed was in {standing.place}: {use.search.error}" if standing and use.search else ""
    )
    top = holders[0] if holders and holders[0].items and (holders[0].grows or holders[0].graphs) else None
    yield Finding(
        f"Memory {what}{_on(record, use)} after {counted(steps, 'training step')}. {cause}{failed}",
        _fix(top) if top else "Use a smaller batch or model, load less at once, or give the job more memory.",
        steps,
        str(top.frame or top.name) if top else str(standing.place.frame) if standing else "",
        "error",
    )
