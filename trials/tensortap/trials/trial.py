"""The `Trial` and `Tensor` that users get: the readers, with plots, tables and notebook display added."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from typing import TYPE_CHECKING, Any

from tensortap.core import launched
from tensortap.core.errors import (
    SMDebugNotImplementedError,
    TrialNotFound,
)
from tensortap.core.modes import ModeKeys
from tensortap.core.stores import is_s3, open_store, split_s3
from tensortap.trials import display, waiting
from tensortap.trials.analysis.stored import timeline_of
from tensortap.trials.reader.index import Index, following
from tensortap.trials.reader.tensor import TensorReader
from tensortap.trials.reader.timeline import StepRange, as_mode
from tensortap.trials.reader.trial import TrialReader

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def create_trial(
    path: str | os.PathLike[str],
    name: str | None = None,
    profiler: bool = False,
    output_dir: str | None = None,
    *,
    attempt: int = -1,
    timeout: float | None = None,
    range_steps: StepRange | None = None,
    check: bool = False,
    index_mode: bool = True,
    cache: bool = False,
    parallel: bool = True,
) -> Trial:
    """Opens the trial, ours or smdebug's, in a folder or at an s3:// path. Raises `TrialNotFound` if none is.

    Args:
        attempt: Which of the runs into this path, or of a run's fresh models, from 0. By default, the latest.
        timeout: The most seconds to wait for the trial to appear, and in `Trial.tensor` for its first step. By
            default, half an hour for a job that this process has started or attached to, and else none.
        range_steps: Only the global steps in [start, end). Either may be None.
        output_dir, check, index_mode, cache, parallel: Accepted as in smdebug. Checksums, the index, the cache and
            threads are always used.
    """
    if profiler:
        raise SMDebugNotImplementedError("tensortap reads tensors, not the profiler's output. Remove profiler=True.")
    text = os.fspath(path)
    text = text if os.path.exists(text) else text.strip()
    store = open_store(text)
    if timeout is None:
        timeout = waiting.START_SECONDS if launched.is_expected(store.location) else 0
    if timeout > 0:
        waiting.await_trial(store, timeout)
    trial: Trial
    if is_s3(text):
        trial = S3Trial(name, *split_s3(text), range_steps, attempt=attempt)
    else:
        trial = LocalTrial(name, text, range_steps, attempt=attempt)
    trial._timeout = timeout
    return trial


@wraps(create_trial, assigned=())
def create_started_trial(*args: Any, **kwargs: Any) -> Trial:
    """smdebug's `create_trial`: as ours, but the wait for the first step is here, so that `tensor_names` lists some."""
    trial = create_trial(*args, **kwargs)
    trial._await_first_step()
    return trial


def has_training_ended(trial_prefix: str | os.PathLike[str]) -> bool:
    """Whether the run has ended. False also while there is no trial yet."""
    try:
        return create_trial(trial_prefix, timeout=0).loaded_all_steps
    except TrialNotFound:
        return False


class Trial(TrialReader):
    """All that one run recorded. Get one from `create_trial`."""

    _timeout = 0.0

    def __repr__(self) -> str:
        return display.trial_repr(self)

    def _repr_html_(self) -> str | None:
        return display.trial_html(self)

    def tensor(self, tname: str) -> Tensor:
        """The tensor of that name, even if it is not listed because only the health record has it.

        In a job that has only just started, this waits for the first step: see `timeout` of `create_trial`.
        """
        if not self.has_tensor(tname):
            self._await_first_step()
        return Tensor(tname, self._listing(tname))

    def _await_first_step(self) -> None:
        timeout = min(self._timeout, self._index.patience)
        if timeout > 0 and self.dynamic_refresh:
            whole = self.with_health_record()
            waiting.wait_until(lambda: self.loaded_all_steps or bool(whole.steps()), timeout, "the job's first step")

    def to_pandas(
        self,
        *,
        regex: str | Sequence[str] | None = None,
        collection: str | None = None,
        mode: ModeKeys | None = None,
        statistics: Sequence[str] | None = None,
    ) -> pd.DataFrame:
        """A table with one row per tensor, kind, worker, mode, step and statistic, and its value.

        By default each tensor gives the statistics saved for it. Those of a full tensor mean reading all its values.
        """
        from tensortap.trials.frames import tidy  # pandas takes a while to import

        tensors = [Tensor(name, self) for name in self.tensor_names(regex=regex, collection=collection)]
        modes = timeline_of(self).modes() if mode is None else [as_mode(mode)]
        with no_refresh(self):
            return tidy(tensors, modes, self.workers(), statistics)

    def plot(
        self,
        regex: str | Sequence[str] | None = None,
        *,
        collection: str | None = None,
        statistic: str | Sequence[str] | None = None,
        mode: ModeKeys | None = None,
        worker: str | None = None,
    ) -> Figure:
        """Draws the loss, the learning rate and the health of the layers, or else each tensor that is selected.

        `statistic` is for selected tensors, as in `Tensor.plot`.
        """
        from tensortap.trials import plots  # matplotlib takes a while to import

        whole = self.with_health_record()
        names = None if regex is collection is None else whole.tensor_names(regex=regex, collection=collection)
        self.maybe_refresh()
        with no_refresh(self):
            return plots.plot_trial(whole, names, statistic, mode, worker)


class Tensor(TensorReader):
    """One tensor of a trial. Get one from `Trial.tensor`."""

    def __init__(self, name: str, trial: Trial) -> None:
        super().__init__(name, trial._index)
        self.trial = trial

    def __repr__(self) -> str:
        return display.tensor_repr(self.trial, self)

    def plot(
        self,
        statistic: str | Sequence[str] | None = None,
        mode: ModeKeys | None = None,
        worker: str | None = None,
        *,
        ax: Axes | None = None,
    ) -> Axes:
        """Draws statistics by step: by default a scalar's value, or else the max, mean, min and std.

        The default `mode` is the first in which the tensor was saved, from TRAIN on.
        """
        from tensortap.trials import plots  # matplotlib takes a while to import

        return plots.plot_tensor(self, statistic, mode, worker, ax)


class LocalTrial(Trial):
    """A trial in a folder, with smdebug's arguments."""

    def __init__(
        self,
        name: str | None,
        dirname: str,
        range_steps: StepRange | None = None,
        *,
        attempt: int = -1,
        **ignored: bool,
    ) -> None:
        super().__init__(Index(open_store(dirname), attempt, range_steps), name)
        self.trial_dir = self.path


class S3Trial(Trial):
    """A trial on S3, with smdebug's arguments."""

    def __init__(
        self,
        name: str | None,
        bucket_name: str,
        prefix_name: str,
        range_steps: StepRange | None = None,
        *,
        attempt: int = -1,
        **ignored: bool,
    ) -> None:
        super().__init__(Index(open_store(f"s3://{bucket_name}/{prefix_name}"), attempt, range_steps), name)
        self.bucket_name = bucket_name
        self.prefix_name = prefix_name


def no_refresh(trials: Trial | Sequence[Trial]) -> AbstractContextManager[Trial | Sequence[Trial]]:
    """Within the block, the trials do not look for new steps."""
    return _following(trials, False)


def refresh(trials: Trial | Sequence[Trial]) -> AbstractContextManager[Trial | Sequence[Trial]]:
    """Within the block, the trials look for new steps, even inside `no_refresh`."""
    return _following(trials, True)


@contextmanager
def _following(trials: Trial | Sequence[Trial], follows: bool) -> Iterator[Trial | Sequence[Trial]]:
    with following([trial._index for trial in ([trials] if isinstance(trials, Trial) else trials)], follows):
        yield trials
