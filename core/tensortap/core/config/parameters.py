"""The keys of a config and the types of their values. The parser and the JSON Schema both read these tables.

SageMaker's API carries only strings, so each type takes a string as well as its native JSON form.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from tensortap.core.config.values import AUTO, OFF
from tensortap.core.errors import did_you_mean
from tensortap.core.kinds import Kind
from tensortap.core.modes import ModeKeys
from tensortap.core.statistics import ALIASES, HISTOGRAM, STATISTICS


@dataclass(frozen=True)
class ValueType:
    """`parse` raises ValueError with the end of a sentence that begins with the key and its value."""

    parse: Callable[[Any], Any]
    schema: Mapping[str, Any]


@dataclass(frozen=True)
class Parameter:
    type: ValueType
    meaning: str


def _any_case(*words: str) -> str:
    return "|".join("".join(f"[{c}{c.upper()}]" if c.isalpha() else c for c in word) for word in words)


def _or_text(native: Mapping[str, Any], pattern: str) -> Mapping[str, Any]:
    return {"anyOf": [native, {"type": "string", "pattern": rf"^\s*({pattern})\s*$"}]}


def _boolean(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "false", "1", "0"):
        raise ValueError("Use true or false.")
    return word in ("true", "1")


def _whole(least: int, *words: str) -> ValueType:
    def parse(value: Any) -> int | str:
        text = str(value).strip().lower()
        if text in words:
            return text
        if not re.fullmatch(r"[0-9]{1,15}(\.0*)?", text) or float(text) < least:
            raise ValueError(f"Use a whole number of {least} or more{''.join(f', or {w!r}' for w in words)}.")
        return int(float(text))

    digits = r"0*[1-9][0-9]*(\.0*)?" if least else r"[0-9]+(\.0*)?"
    pattern = f"{digits}|{_any_case(*words)}" if words else digits
    return ValueType(parse, _or_text({"type": "integer", "minimum": least}, pattern))


def _share(value: Any) -> float:
    text = str(value).strip()
    try:
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        share = 0.0
    if isinstance(value, bool) or not 0 < share <= 1:
        raise ValueError("Use a share of the step time above 0 and at most 1, such as 0.02 or '2%'.")
    return share


def _text(value: Any) -> str:
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise ValueError("Use a string that is not empty.")
    return value


def _pattern(value: Any) -> re.Pattern[str]:
    try:
        return re.compile(_text(value))
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(
            f"{value!r} is not a regular expression: {error}. Write '.*' for 'anything', and give a JSON list "
            "if a pattern holds a comma."
        ) from None


def _choice(choices: Collection[str], aliases: Mapping[str, str] | None = None) -> ValueType:
    spellings = {**{choice: choice for choice in choices}, **(aliases or {})}

    def parse(value: Any) -> str:
        word = str(value).strip().lower()
        if word not in spellings:
            raise ValueError(f"{value!r} is not one of {', '.join(choices)}.{did_you_mean(word, spellings)}")
        return spellings[word]

    return ValueType(parse, {"type": "string", "pattern": rf"^\s*({_any_case(*spellings)})\s*$"})


def _list_of(item: ValueType) -> ValueType:
    def parse(value: Any) -> tuple[Any, ...]:
        if isinstance(value, str):
            value = [part.strip() for part in value.split(",") if part.strip()]
        return tuple(item.parse(part) for part in (value if isinstance(value, list | tuple) else [value]))

    return ValueType(parse, {"anyOf": [{"type": "array", "items": item.schema}, {"type": "string"}, item.schema]})


TEXT = ValueType(_text, {"type": "string", "minLength": 1})
BOOLEAN = ValueType(_boolean, _or_text({"enum": [True, False, 1, 0]}, _any_case("true", "false", "1", "0")))
_SHARE = ValueType(_share, _or_text({"type": "number", "exclusiveMinimum": 0, "maximum": 1}, r"[0-9.eE+-]+\s*%?"))
COUNT = _whole(1)
STEP = _whole(0)
NAMES = _list_of(TEXT)
PATTERNS = _list_of(ValueType(_pattern, TEXT.schema))

SCHEDULE: Mapping[str, Parameter] = {
    "save_interval": Parameter(
        _whole(1, AUTO, OFF), "Save each step that this divides. 'auto' keeps within overhead_budget; 'off' saves none."
    ),
    "save_steps": Parameter(_list_of(_whole(0)), "Steps to save besides those of save_interval."),
    "start_step": Parameter(_whole(0), "The first step to which save_interval applies."),
    "end_step": Parameter(_whole(0), "The first step to which save_interval no longer applies."),
}
_SHARED: Mapping[str, Parameter] = {
    **SCHEDULE,
    **{f"{mode.name.lower()}.{key}": parameter for mode in ModeKeys for key, parameter in SCHEDULE.items()},
    "include_regex": Parameter(PATTERNS, "Also save tensors whose name holds a match for one of these."),
    "reductions": Parameter(
        _list_of(_choice([*STATISTICS, HISTOGRAM], ALIASES)), "Save these statistics instead of the values."
    ),
    "save_shape": Parameter(BOOLEAN, "Save the shape instead of the values."),
    "save_raw_tensor": Parameter(BOOLEAN, "Save the values as well as the reductions or the shape."),
    "save_histogram": Parameter(BOOLEAN, "Also save a histogram."),
}
COLLECTION: Mapping[str, Parameter] = {
    **_SHARED,
    "kinds": Parameter(_list_of(_choice([kind.value for kind in Kind])), "Also save tensors of these kinds."),
    "layer_types": Parameter(NAMES, "Of the kinds saved, keep those from layers of these classes."),
}
HOOK: Mapping[str, Parameter] = {
    **_SHARED,
    "save_all": Parameter(BOOLEAN, "Save every weight, gradient, activation, loss and learning rate."),
    "include_workers": Parameter(_choice(["one", "all"]), "Whether only the first worker saves, or all do."),
    "health_record": Parameter(BOOLEAN, "Whether to keep the health record. Beside collections, true also lists it."),
    "overhead_budget": Parameter(_SHARE, "The share of the run's time that the automatic schedule may spend."),
    "eval_cap": Parameter(_whole(0, OFF), "The most steps of one evaluation that save tensors, or 'off'."),
    "replay_activations": Parameter(
        BOOLEAN, "Get a compiled model's activations by running it again, which repeats its side effects."
    ),
    "nan_replay": Parameter(BOOLEAN, "Run the model again to place a NaN exactly, which repeats its side effects."),
    "save_incident_batch": Parameter(BOOLEAN, "Save the raw batch of the first NaN, of spikes and of a crash."),
    "keep_arguments": Parameter(NAMES, "The arguments and hyperparameters to record as they are, not as digests."),
    "queue_megabytes": Parameter(_whole(1), "The most memory that tensors waiting to be written may take."),
    "spool_megabytes": Parameter(_whole(1), "The most disk that a worker's full tensors may take on their way to S3."),
    "export_tensorboard": Parameter(BOOLEAN, "Also write TensorBoard event files."),
    "tensorboard_dir": Parameter(TEXT, "The folder or s3:// path for TensorBoard event files."),
    "profile": Parameter(BOOLEAN, "Whether to time each step's phases, sample stacks, and watch for hangs and leaks."),
    "hang_seconds": Parameter(_whole(1), "The shortest time without progress that can be a hang."),
    "monitor_milliseconds": Parameter(_whole(100), "How often the use of the CPU, the GPU and memory is measured."),
    "profile_start_step": Parameter(_whole(0), "The first step for the framework's own profiler."),
    "profile_steps": Parameter(_whole(1), "How many steps the framework's own profiler runs for."),
    "profile_start_time": Parameter(_whole(0), "When the framework's own profiler starts, in seconds since 1970."),
    "profile_seconds": Parameter(_whole(1), "How long the framework's own profiler runs, instead of profile_steps."),
}
