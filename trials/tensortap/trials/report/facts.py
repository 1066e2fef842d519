"""What a run was: its config, versions, workers and gaps, and what recording cost."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timezone
from typing import Any
from xml.etree.ElementTree import Element

from tensortap.core.format.events.base import OptimizerEvent
from tensortap.trials.analysis.stored import events_of
from tensortap.trials.facts import shown_metadata, shown_reason, step_counts
from tensortap.trials.report.markup import element, table
from tensortap.trials.report.resources import Resources
from tensortap.trials.report.run import Run
from tensortap.trials.words import counted, duration, percent, size_text

Facts = Mapping[str, Any]
_OWN_TABLES = ("format", "time", "versions", "hyperparameters", "options", "collections", "rules")
#: The script's own setup, by its member of the metadata.
_SETUP = {"trainer": "The trainer's arguments", "tracker": "The tracker's config"}
_MOST_OPEN_ROWS = 30
_OVERHEAD = {
    "reading": "Training stood still while tensors were read",
    "waiting": "Training waited for the disk",
    "writing": "CPU time of writing, beside training",
}
_LOWER_BOUND = (
    "Of the first worker. This is a lower bound: it leaves out the hooks' own Python, the diagnosis's probes, colder "
    "caches, uploads, and kernels on a GPU or in a compiled graph. With MXNet, it may include waits for queued work."
)


def fact_cards(measured: Sequence[Resources]) -> list[Element]:
    runs = [one.run for one in measured]

    def of_metadata(get: Callable[[Facts], Facts]) -> list[Facts]:
        return [get(run.trial.metadata) for run in runs]

    labels = [run.label for run in runs]
    return [
        _card("Run", labels, list(map(_run, runs)), ""),
        _gaps(runs),
        _card("Versions", labels, of_metadata(lambda known: known.get("versions", {})), "They were not recorded."),
        _card("Hyperparameters", labels, list(map(_hyperparameters, runs)), "None were recorded."),
        *(
            _card(title, labels, found, "")
            for member, title in _SETUP.items()
            if any(found := [_members(shown_metadata(run.trial).get(member)) for run in runs])
        ),
        _card("Workers", labels, list(map(_workers, measured)), "No process recorded anything."),
        _card(
            "Overhead",
            labels,
            list(map(_overhead, measured)),
            "It was not recorded, or the run was too short.",
            _LOWER_BOUND,
        ),
        _card("Config", labels, of_metadata(lambda known: known.get("options", {})), "It was not recorded."),
        _card("Collections", labels, list(map(_collections, runs)), "None were recorded."),
    ]


def steps_text(run: Run) -> str:
    return ", ".join(f"{count:,} {mode}" for mode, count in step_counts(run.trial).items()) or "0"


def _card(title: str, labels: Sequence[str], facts: Sequence[Facts], if_empty: str, note: str = "") -> Element:
    """A table of facts. With two runs, the rows that differ stand out."""
    rows = [[name, *(as_text(one.get(name, "")) for one in facts)] for name in {n: 0 for one in facts for n in one}]
    if not rows:
        return element("div.card", element("h3", title), element("p.missing", if_empty))
    made = table(["", *labels], rows)
    for row, node in zip(rows, made[1:] if len(labels) > 1 else (), strict=False):
        if len(set(row[1:])) > 1:
            node.set("class", "differs")
    if len(rows) > _MOST_OPEN_ROWS:
        made = element("details", element("summary", f"All {len(rows)}"), made)
    return element("div.card", element("h3", title), made, element("p.hint", note) if note else None)


def as_text(value: Any) -> str:
    return value if isinstance(value, str) and value else "" if value in ("", None) else json.dumps(value, default=str)


def _run(run: Run) -> Facts:
    trial = run.trial
    known = shown_metadata(run.trial)
    facts = {
        "path": trial.path,
        "status": ". ".join(filter(None, [trial.status, shown_reason(trial)])),
    }
    if known.get("time"):
        facts["started"] = f"{datetime.fromtimestamp(known['time'], timezone.utc):%Y-%m-%d %H:%M:%S} UTC"
    facts |= {
        "steps": steps_text(run),
        **({"attempts at this path": str(trial.attempts)} if trial.attempts > 1 else {}),
    }
    if skipped := trial.skipped_steps():
        facts["skipped updates"] = f"{len(skipped):,}"
    if git := _members(known.pop("git", None)):
        facts["git commit"] = f"{git.get('commit')}{', with uncommitted changes' * bool(git.get('dirty'))}"
    for member in ("seeds", "parameters"):
        if found := _members(known.pop(member, None)):
            facts[member] = ", ".join(f"{name} {value}" for name, value in found.items())
    return facts | {name: value for name, value in known.items() if name not in (*_OWN_TABLES, *_SETUP)}


def _members(value: Any) -> Facts:
    return value if isinstance(value, dict) else {}


def _hyperparameters(run: Run) -> Facts:
    """The job's, and the settings with which each optimizer began."""
    given = shown_metadata(run.trial).get("hyperparameters")
    facts = dict(given) if isinstance(given, dict) else {}
    for optimizer in events_of(run.trial, OptimizerEvent):
        facts.setdefault(optimizer.name, optimizer.kind)
        for number, group in enumerate(optimizer.groups):
            for key, value in group.items():
                if value is not None and value is not False:
                    facts.setdefault(f"{optimizer.name}{f'[{number}]' * bool(number)}.{key}", value)
    return facts


def _workers(measured: Resources) -> Facts:
    facts = dict.fromkeys(measured.run.trial.workers(), "")
    for worker, usage in measured.usage.items():
        parts = [f"{duration(usage['cpu'][-1])} of CPU"] if usage["cpu"][-1] > 0 else []
        parts += [f"{size_text(usage['peak_memory'][-1])} at most"] * bool(usage["peak_memory"][-1] > 0)
        facts[worker] = ", ".join(parts)
    return facts


def _overhead(measured: Resources) -> Facts:
    seconds = measured.overhead()
    return {
        words: f"{duration(seconds[name])} ({percent(seconds[name] / seconds['time'])} of the run)"
        for name, words in (_OVERHEAD.items() if seconds else ())
    }


def _collections(run: Run) -> Facts:
    with run.surviving("The collections"):
        described = {entry["name"]: entry for entry in run.trial.metadata.get("collections", ())}
        return {
            name: "; ".join([counted(len(saved.tensor_names), "tensor"), *_settings(described.get(name, {}))])
            for name, saved in run.trial.collections().items()
        }
    return {}


def _settings(collection: Facts) -> list[str]:
    schedule = collection.get("save_config", {}).get("TRAIN")
    settings = {**(schedule if isinstance(schedule, dict) else {}), **collection}
    return [
        f"{name} {', '.join(map(str, value)) if isinstance(value, list) else as_text(value)}"
        for name, value in settings.items()
        if value and name not in ("name", "save_config")
    ]


def _gaps(runs: Sequence[Run]) -> Element:
    rows = []
    for run in runs:
        found = [
            (gap.what + ("" if gap.step is None else f", at step {gap.step:,}"), gap.reason) for gap in run.trial.gaps
        ]
        rows += [
            (f"{run.label}: {what}" if run.label else what, why) for what, why in (*found, *run.unreadable.items())
        ]
    return element(
        "div.card.gaps", element("h3", "Gaps"), table((), rows) if rows else element("p", "Nothing was lost.")
    )
