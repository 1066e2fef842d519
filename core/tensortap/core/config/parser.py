"""Turns a config document into `Config`, or into an error that names the file and the key."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from tensortap.core import environment
from tensortap.core.config import parameters
from tensortap.core.config.health import health_collections
from tensortap.core.config.members import Values, members_of, value_of
from tensortap.core.config.rules import parse_rules
from tensortap.core.config.values import (
    AUTO,
    BUILT_IN_COLLECTIONS,
    DEFAULT_INTERVAL,
    OFF,
    Collection,
    Config,
    Options,
    RuleSpec,
    Schedule,
)
from tensortap.core.errors import ConfigError, did_you_mean
from tensortap.core.kinds import ACTIVATIONS, Kind
from tensortap.core.modes import ModeKeys
from tensortap.core.printed_metrics import DEFINITIONS, MetricPatterns
from tensortap.core.statistics import HISTOGRAM
from tensortap.core.stores import is_s3, split_s3

#: Where a supervisor puts what its rules need, in the config that it gives the script.
RULE_COLLECTIONS = "RuleCollections"
_TYPO_SIMILARITY = 0.83
_TOP_LEVEL = (
    DEFINITIONS,
    "LocalPath",
    "S3OutputPath",
    "HookParameters",
    "CollectionConfigurations",
    "Rules",
    RULE_COLLECTIONS,
    "$schema",
    "S3Path",  # in early SageMaker configs; no hook has ever read it
)


def load_config(path: str | os.PathLike[str], *, script_fills_collections: bool = False) -> Config:
    """Reads the config for a training process. The job's TensorBoard folder overrides the config's."""
    config = parse_config(read_document(path), os.fspath(path), script_fills_collections=script_fills_collections)
    path = os.environ.get(environment.TENSORBOARD_CONFIG) or environment.SAGEMAKER_TENSORBOARD_FILE
    if not os.path.isfile(path):
        return config
    document = read_document(path)
    folder = document.get("LocalPath") if isinstance(document, dict) else None
    if not folder or not isinstance(folder, str):
        raise ConfigError(f'{path} names no folder. Write it as {{"LocalPath": "/opt/ml/output/tensorboard"}}.')
    return config.with_tensorboard_dir(folder)


def read_document(path: str | os.PathLike[str]) -> Any:
    """The JSON in a config file, which may be UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    name = os.fspath(path)
    try:
        with open(path, "rb") as file:
            return json.loads(file.read(), object_pairs_hook=_without_repeats)
    except OSError as error:
        raise ConfigError(f"{name}: cannot read the config: {error.strerror}. Check the path.") from None
    except json.JSONDecodeError as error:
        raise ConfigError(
            f"{name}, line {error.lineno}, column {error.colno}: not valid JSON: {error.msg}. "
            "JSON needs double quotes, and allows neither comments nor trailing commas."
        ) from None
    except ConfigError as error:
        raise ConfigError(f"{name}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{name}: not a JSON text file ({error}). Save it as UTF-8.") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members and members[key] != value:
            raise ConfigError(f"{key} is given twice, with different values. Keep one.")
        members[key] = value
    return members


def parse_config(document: Any, source: str = "debug config", *, script_fills_collections: bool = False) -> Config:
    """Parses a config document. `source` names it in errors.

    `script_fills_collections` is for a script with a hook of its own. Its collections may have any name, and it gets no
    health record beside them unless it asks.
    """
    try:
        return _config(document, script_fills_collections)
    except ConfigError as error:
        raise ConfigError(f"{source}: {error}") from None


def _config(document: Any, for_own_hook: bool) -> Config:
    top = members_of(document, _TOP_LEVEL, "")
    MetricPatterns(top.get(DEFINITIONS, []))  # only checked here: the injector reads them from the document
    hook = _parameters(top.get("HookParameters", {}), parameters.HOOK, "HookParameters")
    entries = top.get("CollectionConfigurations", [])
    if not isinstance(entries, list | tuple):
        raise ConfigError('CollectionConfigurations must be a list, such as [{"CollectionName": "weights"}].')
    collections = [
        _entry(entry, hook, f"CollectionConfigurations[{n}]", for_own_hook) for n, entry in enumerate(entries)
    ]
    if hook.get("save_all") and all(collection.name != "all" for collection in collections):
        collections.append(_collection("all", {}, hook, "HookParameters"))
    if hook.get("include_regex"):
        collections.append(_collection("default", {"include_regex": hook["include_regex"]}, hook, "HookParameters"))

    requested = tuple(collection.name for collection in collections)
    health = hook.get("health_record", not collections)
    if health:
        # Hook parameters steer the health record only when there are no collections for them to steer.
        steering = {} if collections else hook
        schedules = _schedules([steering], AUTO, "HookParameters")
        record = health_collections(schedules, _statistics(steering), steering.get("save_raw_tensor", False))
        collections += [dataclasses.replace(one, drawn=hook.get("save_histogram", True)) for one in record]
    elif "losses" not in requested:
        collections.append(dataclasses.replace(_collection("losses", {}, hook, "HookParameters"), follows=True))
    if not (health or "health_record" in hook or for_own_hook):
        record = health_collections(_schedules([], AUTO, ""), (), False)
        collections += [dataclasses.replace(one, hidden=True) for one in record]
    rules = parse_rules(top.get("Rules", []))
    for_rules = _for_rules(top, rules, hook, collections[: len(requested)])
    options = _options(hook, health)
    defaults = _collection("", {}, hook, "HookParameters")
    everything = (*collections, *for_rules)
    return Config(*_paths(top), everything, requested, health, options, rules, defaults, hook.get("save_all", False))


def _for_rules(top: Values, rules: tuple[RuleSpec, ...], hook: Values, users: list[Collection]) -> list[Collection]:
    """The extra collections that rules need. They take only a missing schedule from the rest of the config."""
    needs = top.get(RULE_COLLECTIONS, [])
    if not isinstance(needs, list | tuple):
        raise ConfigError(f"{RULE_COLLECTIONS} must be a list, like CollectionConfigurations.")
    entries = [(entry, f"{spec.name}.CollectionsToSave") for spec in rules for entry in spec.collections]
    entries += [(entry, RULE_COLLECTIONS) for entry in needs]
    collections: list[Collection] = []
    for entry, where in entries:
        known = {one.name: one for one in (*collections, *users) if one.name not in BUILT_IN_COLLECTIONS}
        name, own = _named(entry, where)
        if not (name in BUILT_IN_COLLECTIONS or name in known or _selects(own)):
            raise _unknown_collection(name, [*BUILT_IN_COLLECTIONS, *known], where)
        collection = _collection(name, own, {"save_histogram": False}, where)
        if not any(key.rpartition(".")[2] in ("save_interval", "save_steps") for key in own):
            collection = dataclasses.replace(collection, schedules=_schedules([own, hook], AUTO, where))
        if like := None if collection.kinds or collection.patterns else known.get(name):
            collection = dataclasses.replace(
                collection, kinds=like.kinds, layer_types=like.layer_types, patterns=like.patterns
            )
        if any(name == one.name for one in users):  # a trial lists members by name, and the user's must stay theirs
            collection = dataclasses.replace(collection, name=f"rules/{name}")
        if collection not in collections:
            collections.append(collection)
    return collections


def _paths(top: Values) -> tuple[str | None, str | None]:
    local, remote = (
        value_of(top[key], parameters.TEXT, key) if key in top else None for key in ("LocalPath", "S3OutputPath")
    )
    if local and is_s3(local) and not remote:
        local, remote = None, local
    if local and "://" in local:
        raise ConfigError(f"LocalPath is {local!r}. Use a folder here, and S3OutputPath for an s3:// path.")
    if remote:
        try:
            split_s3(remote)
        except ConfigError as error:
            raise ConfigError(f"S3OutputPath: {error} For a folder, use LocalPath.") from None
    return local, remote


def _options(hook: Values, health: bool) -> Options:
    given = {field.name: hook[field.name] for field in dataclasses.fields(Options) if field.name in hook}
    if given.get("eval_cap") == OFF:
        given["eval_cap"] = None
    # Rules compare the workers' health records, so by default each keeps one.
    given.setdefault("include_workers", "all" if health else "one")
    given["export_tensorboard"] = bool(given.get("export_tensorboard") or given.get("tensorboard_dir"))
    return Options(**given)


def _entry(entry: Any, hook: Values, where: str, for_own_hook: bool) -> Collection:
    """A collection that selects nothing may be filled by the script, unless its name is a typo of a built-in one."""
    name, own = _named(entry, where)
    if not (for_own_hook or name in BUILT_IN_COLLECTIONS or _selects(own)) and _is_typo(name):
        raise _unknown_collection(name, list(BUILT_IN_COLLECTIONS), where)
    return _collection(name, own, hook, f"{where}.CollectionParameters")


def _named(entry: Any, where: str) -> tuple[str, Values]:
    """An entry's name and parameters."""
    members = members_of(entry, ("CollectionName", "CollectionParameters"), where)
    if "CollectionName" not in members:
        raise ConfigError(f"{where} has no CollectionName. Add one, such as 'weights'.")
    name = value_of(members["CollectionName"], parameters.TEXT, f"{where}.CollectionName").strip()
    at = f"{where}.CollectionParameters"
    return name, _parameters(members.get("CollectionParameters", {}), parameters.COLLECTION, at)


def _selects(own: Values) -> bool:
    return bool("include_regex" in own or own.get("kinds") or own.get("layer_types"))


def _is_typo(name: str) -> bool:
    """Whether a name misspells a built-in collection: `gradient`, `bias` or `wieghts`, but not `my_weights`."""
    word = name.lower()
    is_cut_short = any(known.startswith(word) for known in BUILT_IN_COLLECTIONS)
    return is_cut_short or bool(get_close_matches(word, BUILT_IN_COLLECTIONS, cutoff=_TYPO_SIMILARITY))


def _unknown_collection(name: str, known: list[str], where: str) -> ConfigError:
    return ConfigError(
        f"{where}.CollectionName is {name!r}, which is not built in.{did_you_mean(name, known)} "
        f"Use one of {', '.join(known)}, or give it an include_regex: an empty one if the script fills it."
    )


def _collection(name: str, own: Values, hook: Values, where: str) -> Collection:
    form = {**hook, **own}
    kinds = BUILT_IN_COLLECTIONS.get(name, frozenset()) | {Kind(kind) for kind in own.get("kinds", ())}
    layer_types = frozenset(layer_type.lower() for layer_type in own.get("layer_types", ()))
    return Collection(
        name,
        _schedules([own, hook], DEFAULT_INTERVAL, where),
        kinds=kinds or (ACTIVATIONS if layer_types else frozenset()),
        layer_types=layer_types,
        patterns=own.get("include_regex", ()),
        statistics=_statistics(form),
        full=form.get("save_raw_tensor", False) or not (form.get("reductions") or form.get("save_shape")),
        drawn=form.get("save_histogram", True),
    )


def _statistics(form: Values) -> tuple[str, ...]:
    return tuple(dict.fromkeys([*form.get("reductions", ()), *([HISTOGRAM] if form.get("save_histogram") else [])]))


def _schedules(levels: list[Values], default_interval: int | str, where: str) -> Mapping[ModeKeys, Schedule]:
    """Each mode's schedule. A setting comes from the first level that has it: for the mode, plain, or `global`."""

    def setting(mode: ModeKeys, key: str, default: Any) -> Any:
        spellings = (f"{mode.name.lower()}.{key}", key, f"global.{key}")
        return next((level[name] for level in levels for name in spellings if name in level), default)

    schedules = {}
    for mode in ModeKeys:
        start = setting(mode, "start_step", 0)
        end = setting(mode, "end_step", None)
        if end is not None and end < start:
            raise ConfigError(
                f"{where}: end_step ({end}) is before start_step ({start}) in {mode.name} mode. Swap or remove them."
            )
        interval = setting(mode, "save_interval", None)
        steps = setting(mode, "save_steps", ())
        schedules[mode] = Schedule(interval or default_interval, frozenset(steps), start, end, interval is not None)
    return schedules


def _parameters(given: Any, known: Mapping[str, parameters.Parameter], where: str) -> Values:
    members = members_of(given, known, where)
    return {key: value_of(value, known[key].type, f"{where}.{key}") for key, value in members.items()}
