"""Many runs in one table: the settings that differ, what each achieved, and its verdict."""

from __future__ import annotations

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from tensortap.core.errors import ConfigError
from tensortap.core.stores import Store, is_s3, open_store
from tensortap.trials.diagnosis import OnProgress
from tensortap.trials.discovery import find_trials
from tensortap.trials.sweep.ranking import ranked
from tensortap.trials.sweep.rows import Row, row_of, rows_at
from tensortap.trials.sweep.table import Sweep, side_by_side
from tensortap.trials.trial import Trial

__all__ = ["Row", "Sweep", "compare"]

Source = Trial | str | os.PathLike[str]
_THREADS = 16


def compare(
    *trials: Source | Iterable[Source],
    by: str | None = None,
    ascending: bool | None = None,
    on_progress: OnProgress | None = None,
) -> Sweep:
    """Sets trials, or all that are in folders of them, side by side. Each fresh model of a launch has a row.

    Args:
        by: The loss, metric or setting that ranks them. Default: `eval_loss`, or `loss` if none was evaluated.
        ascending: Whether the lowest comes first. By default, the name tells: a loss or an error is better when low.
        on_progress: Called with the number of trials that have been read, and the number of all.
    """
    sources = [one for given in trials for one in ([given] if isinstance(given, Trial | str | os.PathLike) else given)]
    if not sources:
        raise ConfigError("There is nothing to compare. Name trials, or a folder or s3:// path that holds some.")
    rows = [row_of(source) for source in sources if isinstance(source, Trial)]
    stores = _stores([os.fspath(source) for source in sources if not isinstance(source, Trial)])
    # Threads hide S3's latency. On a folder they would only add cost.
    pool = ThreadPoolExecutor(_THREADS if any(is_s3(store.location) for store in stores) else 1)
    try:
        for done, found in enumerate(pool.map(rows_at, stores), 1):
            rows += found
            if on_progress:
                on_progress(done, len(stores))
    finally:
        pool.shutdown(cancel_futures=True)  # so that Ctrl-C does not wait for the rest
    return Sweep(*ranked(side_by_side(rows), by, ascending))


def _stores(paths: Iterable[str]) -> list[Store]:
    """A trial that is named twice counts once."""
    buckets: dict[str, Store] = {}
    found: dict[str, Store] = {}
    for path in paths:
        root = open_store(path if os.path.exists(path) else path.strip())
        if is_s3(root.location):  # the paths in one bucket share its connections
            bucket, _, prefix = root.location.removeprefix("s3://").partition("/")
            root = buckets.setdefault(bucket, open_store(f"s3://{bucket}")).below(prefix)
        found |= {store.location: store for store in find_trials(root)}
    return list(found.values())
