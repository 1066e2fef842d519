"""What differs in how two runs were set up."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import Any

from tensortap.core.format.events.base import OptimizerEvent
from tensortap.core.secrets import REDACTED, Secrets, kept_names
from tensortap.trials.analysis.stored import events_of
from tensortap.trials.diff.result import Change
from tensortap.trials.diff.sides import Side

_OPTION = re.compile(r"--?[^\W\d]")
_ASSIGNMENT = re.compile(r"([^=\s]+)=(.*)", re.DOTALL)
#: Ray's workers are started with ports and addresses, and the user's arguments are elsewhere.
_RAY_WORKER = os.path.join("workers", "default_worker.py")


def changed_settings(a: Side, b: Side, notes: list[str]) -> Iterator[Change]:
    # A value that only one side was recorded with is compared by its digest.
    secrets = Secrets({}, kept_names(a.trial.metadata) & kept_names(b.trial.metadata))
    ours = settings_of(a, secrets)
    theirs = settings_of(b, secrets)
    for section in ours:
        one = ours[section]
        other = theirs[section]
        if one is None or other is None:
            if one or other:
                notes.append(f"{'A' if one is None else 'B'} recorded no {section} settings.")
            continue
        for name in {**one, **other}:
            values = one.get(name), other.get(name)
            # By their text, NaN equals NaN. A job passes its hyperparameters as arguments too.
            is_listed = section == "argument" and all(
                name.lstrip("-") in (side["hyperparameter"] or ()) for side in (ours, theirs)
            )
            if None not in values and REDACTED in str(values):
                notes.append("Settings that were redacted without a digest are not compared.")
            elif values[0] != values[1] and repr(values[0]) != repr(values[1]) and not is_listed:
                yield Change(section, name, *values)


def settings_of(side: Side, secrets: Secrets) -> dict[str, dict[str, Any] | None]:
    """A run's settings by section, with None for a section that the trial does not have."""
    facts = secrets.conceal_metadata(side.trial.metadata)
    script = facts.get("script", "")
    arguments = facts.get("arguments")
    run = {"workers": side.trial.num_workers, "steps": side.trial.step_count(side.training)}
    return {
        "hyperparameter": _flat(facts.get("hyperparameters")),
        "argument": _options(arguments) if isinstance(arguments, list) and not script.endswith(_RAY_WORKER) else None,
        "optimizer": secrets.scrub_all(_optimizers(side)) or None,
        "trainer": _flat(facts.get("trainer")),
        "tracker": _flat(facts.get("tracker")),
        "seed": _flat(facts.get("seeds")),
        "parameters": _flat(facts.get("parameters")),
        "git": _flat(facts.get("git")),
        "version": _flat(facts.get("versions")),
        "run": {"script": os.path.basename(script) or None, "status": side.trial.status, **run},
    }


def _flat(members: Any) -> dict[str, Any] | None:
    if not isinstance(members, Mapping):
        return None
    flat: dict[str, Any] = {}
    for name, member in members.items():
        inner = _flat(member)
        flat |= {f"{name}.{key}": value for key, value in inner.items()} if inner else {name: member}
    return flat


def _options(arguments: Sequence[Any]) -> dict[str, Any]:
    """Arguments by name, so that order and `--lr=1` against `--lr 1` are no difference. A bare flag is True."""
    options: dict[str, list[str]] = {}
    places = (f"#{number}" for number in count(1))
    values = None
    for word in map(str, arguments):
        is_option = bool(_OPTION.match(word))
        if (given := _ASSIGNMENT.fullmatch(word)) and (is_option or values is None):
            options.setdefault(given[1], []).append(given[2])
            values = None
        elif is_option:
            values = options.setdefault(word, [])
        elif values is not None:
            values.append(word)
        else:
            options[next(places)] = [word]
    return {name: " ".join(words) if words else True for name, words in options.items()}


def _optimizers(side: Side) -> dict[str, Any]:
    """The settings of each optimizer at its first step."""
    settings: dict[str, Any] = {}
    for event in events_of(side.trial, OptimizerEvent):
        if event.worker == side.worker:
            name = f"{event.name} from step {event.step}" if event.step else event.name
            settings[name] = event.kind
            for number, group in enumerate(event.groups):
                prefix = name * (name != "optimizer") + f" group{number}" * (number > 0)
                settings |= {f"{prefix} {key}".lstrip(): value for key, value in (_flat(group) or {}).items()}
    return settings
