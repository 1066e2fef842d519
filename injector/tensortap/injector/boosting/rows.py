"""Fingerprints of a table's rows, and a small sample of them. Both are taken before a library bins the table."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from tensortap.injector.graph.arrays import Array

#: A larger table is sampled, so that looking at it takes some tens of milliseconds.
_MOST_CELLS = 2_000_000
_MOST_ROWS = 100_000
_FEWEST_ROWS = 200
_KEPT_CELLS = 500_000
_KEPT_ROWS = 4096
_CHECKED_COLUMNS = 64


@dataclass(frozen=True)
class Rows:
    """What is kept of a table.

    Attributes:
        count: The number of its rows.
        picked: The numbers of the rows that have a hash, in random order.
        sample: The first of those rows, as an array or a SciPy matrix.
    """

    count: int
    picked: Array
    hashes: Array
    sample: Any

    def column(self, number: int) -> Array:
        column = self.sample[:, [number]]
        return np.asarray(column.toarray() if hasattr(column, "toarray") else column).ravel()

    def labelled_hashes(self, labels: Array) -> Array:
        hashes: Array = self.hashes * np.uint64(0x9E3779B97F4A7C15) + _hashes(
            labels.reshape(len(labels), -1)[self.picked].astype(np.float32)
        )
        return hashes

    def only(self, numbers: Any) -> Rows:
        """The table of the rows with these sorted numbers."""
        kept = np.flatnonzero(np.isin(self.picked, numbers))
        sample = self.sample[kept[kept < self.sample.shape[0]]]
        return Rows(len(numbers), np.searchsorted(numbers, self.picked[kept]), self.hashes[kept], sample)

    @property
    def is_continuous(self) -> bool:
        """Whether one feature alone tells most of the different rows apart."""
        rows, columns = self.sample.shape
        different = len(np.unique(self.hashes[:rows]))
        checked = range(0, columns, max(1, columns // _CHECKED_COLUMNS))
        return different >= 50 and any(len(np.unique(self.column(one))) > 0.6 * different for one in checked)


def pick(count: int, cells: int) -> Array:
    """Row numbers in random order. Tables of one size get the same ones, and no generator of the script's is used."""
    wanted = min(count, _MOST_ROWS, max(_FEWEST_ROWS, _MOST_CELLS * count // max(cells, 1)))
    return np.random.Generator(np.random.PCG64(count)).choice(count, wanted, replace=False)


@np.errstate(all="ignore")
def rows_of(table: Any) -> Rows | None:
    """Takes a table of NumPy, SciPy, pandas, Polars or Arrow. None for any other, such as a file."""
    library = type(table).__module__.partition(".")[0]
    if library not in ("numpy", "scipy", "pandas", "polars", "pyarrow") or len(table.shape) != 2 or 0 in table.shape:
        return None
    count, columns = table.shape
    picked = pick(count, table.nnz if library == "scipy" else count * columns)
    if library == "scipy":
        return of_picked(count, picked, table.tocsr()[picked])
    if library == "numpy":
        return of_picked(count, picked, np.asarray(table[picked], np.float32))
    if library == "pandas":
        if all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in table.dtypes):
            return of_picked(count, picked, table.iloc[picked].to_numpy(np.float32))
        part = [_from_pandas(column) for _, column in table.iloc[picked].items()]
    elif library == "polars":
        part = [column.to_physical().to_numpy() for column in table[picked].get_columns()]
    else:
        part = [np.asarray(column) for column in table.take(picked).columns]
    is_numeric = all(column.dtype.kind in "biuf" for column in part)
    return of_picked(count, picked, np.array(part, np.float32).T) if is_numeric else None


def of_picked(count: int, picked: Array, part: Any) -> Rows:
    """`part` has the picked rows, as a float32 array or a CSR matrix."""
    kept = min(_KEPT_ROWS, max(_FEWEST_ROWS, _KEPT_CELLS * len(picked) // max(part.size, 1)))
    return Rows(count, picked, _hashes(part), part[:kept].copy())


def _from_pandas(column: Any) -> Array:
    numbers = column.cat.codes if column.dtype.name == "category" else column
    if numbers.dtype.kind not in "biuf":
        return np.empty(0, object)
    return np.asarray(numbers.to_numpy(np.float32, na_value=np.nan))


def _hashes(part: Any) -> Array:
    """Zeros and missing values add nothing, so a row has the same hash whether it is dense or sparse."""
    factors = np.random.PCG64(0).random_raw(part.shape[1]) | np.uint64(1)
    is_dense = isinstance(part, np.ndarray)
    values = (part if is_dense else part.data).astype(np.float32, order="C")
    values[np.isnan(values)] = 0
    bits = values.view(np.uint32).astype(np.uint64)
    if is_dense:
        return np.asarray(bits @ factors)
    sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(bits * factors[part.indices])])
    return np.asarray(np.diff(sums[part.indptr]))
