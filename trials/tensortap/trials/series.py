"""Statistics from records: derived from stored fields where those are there, else computed from the values."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensortap.core.errors import ConfigError, did_you_mean
from tensortap.core.format.segment import Column
from tensortap.core.statistics import ALIASES, STATISTICS, Fields, Floats, fields_of, summarize
from tensortap.core.stores import Store
from tensortap.trials.cache import in_parallel
from tensortap.trials.records import Records, has_values

VALUE = "value"


def statistic_named(name: str, absolute: bool = False) -> str:
    word = ALIASES.get(str(name).lower(), str(name).lower())
    word = f"abs_{word}" if absolute and not word.startswith("abs_") else word
    if word not in STATISTICS and word != VALUE:
        known = [VALUE, *STATISTICS]
        raise ConfigError(f"{word!r} is not a statistic.{did_you_mean(word, known)} Use one of {', '.join(known)}.")
    return word


def stores(column: Column, groups: Sequence[str]) -> bool:
    return set(fields_of(groups)) <= set(column.fields)


def can_give(column: Column, groups: Sequence[str]) -> bool:
    return stores(column, groups) or (has_values(column) and "update" not in groups)


def fields_for(records: Records, groups: Sequence[str], store: Store) -> Fields:
    if stores(records.column, groups):
        return records.fields
    if VALUE in records.fields and groups == ("moments",):
        return {**records.fields, **_moments_of_scalars(records.fields[VALUE])}

    def summarized(row: int) -> list[float]:
        value = records.value(row, store)
        if groups != (VALUE,):
            return summarize(value, groups, 1 if value.ndim > 3 else -1)
        if value.size != 1:
            raise ConfigError(f"{records.column.name} has shape {value.shape}. Name a statistic, as in series('mean').")
        return [float(value.item())]

    names = fields_of(groups)
    table: Floats = np.array(in_parallel(summarized, range(len(records.keys)), store)).reshape(-1, len(names))
    return {**records.fields, **dict(zip(names, table.T, strict=True))}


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
