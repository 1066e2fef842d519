"""Statistics from records: derived from stored fields where those are there, else computed from the values."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from tensortap.core.errors import ConfigError, did_you_mean
from tensortap.core.format.segment import Column
from tensortap.core.statistics import ALIASES, HISTOGRAM, STATISTICS, Fields, Floats, derive, fields_of
from tensortap.core.stores import Store
from tensortap.trials.reader.cache import in_parallel
from tensortap.trials.reader.records import TEXT, Records, has_shape, has_values
from tensortap.trials.reader.timeline import Ints

VALUE = "value"
#: The field that each ratio is divided by. Where that is 0, as for a bias that starts at zero, charts show no NaN.
DIVISORS = {"update_ratio": "sampled_sumsq", "update_lost": "pushed"}


def statistic_named(name: str, absolute: bool = False) -> str:
    word = ALIASES.get(str(name).lower(), str(name).lower())
    word = f"abs_{word}" if absolute and not word.startswith("abs_") else word
    if word not in STATISTICS and word != VALUE:
        known = [VALUE, *STATISTICS]
        raise ConfigError(f"{word!r} is not a statistic.{did_you_mean(word, known)} Use one of {', '.join(known)}.")
    return word


def as_given(statistic: str) -> str:
    """The field of a statistic that was stored as such, as smdebug did, and not as what it is derived from."""
    return f"={statistic}"


def groups_of(statistic: str) -> tuple[str, ...]:
    return (statistic,) if statistic in (VALUE, HISTOGRAM) else STATISTICS[statistic].groups


def stores(column: Column, statistic: str) -> bool:
    return as_given(statistic) in column.fields or (has_shape(column) and _is_derivable(statistic, column.fields))


@lru_cache(maxsize=1024)
def _is_derivable(statistic: str, fields: tuple[str, ...]) -> bool:
    return set(fields_of(groups_of(statistic))) <= set(fields)


def can_give(column: Column, statistic: str) -> bool:
    computable = has_values(column) and column.dtype != TEXT and "update" not in groups_of(statistic)
    return computable or stores(column, statistic)


def derived(statistic: str, fields: Fields) -> Floats:
    if as_given(statistic) in fields:
        return fields[as_given(statistic)]
    return fields[VALUE] if statistic == VALUE else derive(statistic, fields)


def series_of(statistic: str, parts: Sequence[tuple[Ints, Fields]]) -> tuple[Ints, Floats]:
    """Joins runs of steps, each with its fields."""
    steps = np.concatenate([np.empty(0, np.int64), *(steps for steps, _ in parts)])
    order = np.argsort(steps, kind="stable")
    return steps[order], np.concatenate([np.empty(0), *(derived(statistic, fields) for _, fields in parts)])[order]


def fields_for(records: Records, statistic: str, store: Store) -> Fields:
    groups = groups_of(statistic)
    if stores(records.column, statistic):
        return records.fields
    if VALUE in records.fields and groups == ("moments",):
        return {**records.fields, **_moments_of_scalars(records.fields[VALUE])}
    groups = ("moments", HISTOGRAM) if statistic == HISTOGRAM else groups
    rows = in_parallel(lambda row: records.summary(row, groups, store), range(len(records.keys)), store)
    names = fields_of(groups)
    return {**records.fields, **dict(zip(names, np.array(rows).reshape(-1, len(names)).T, strict=True))}


def _moments_of_scalars(x: Floats) -> Fields:
    with np.errstate(all="ignore"):
        return {
            "min": x,
            "max": x,
            "sum": x,
            "sumsq": x * x,
            "m2": x - x,
            "nan": np.isnan(x) * 1.0,
            "inf": np.isinf(x) * 1.0,
        }
