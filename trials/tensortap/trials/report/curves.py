"""The losses, the learning rates and the other single numbers of a run."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice

from tensortap.core.boosting import BOOSTER
from tensortap.core.kinds import GRADIENT_NORM, Kind
from tensortap.trials.analysis.stored import workers_with
from tensortap.trials.logged import PREFIX, is_logged
from tensortap.trials.reader.series import VALUE
from tensortap.trials.report.charts import Chart, Line, Mark, line, line_with_trend
from tensortap.trials.report.run import Run
from tensortap.trials.results import telling_metrics

_MOST_LINES = 4
_MOST_METRICS = 8


def objectives(run: Run) -> list[str]:
    losses = run.of_kind(Kind.LOSS)
    shown = [info for info in losses if info.objective or info.model == BOOSTER] or losses
    return [info.name for info in shown[:_MOST_LINES]]


def loss_chart(runs: Sequence[Run], marks: Sequence[Mark]) -> Chart:
    """The losses that were trained on, and those of evaluation. Their terms are in the list of tensors."""
    lines: list[Line] = []
    for run in runs:
        losses = run.of_kind(Kind.LOSS)
        names = objectives(run)
        workers = run.workers if len(names) == len(runs) == 1 else []
        own = [found for name in names for found in _of_workers(run, name, workers)]
        passes = {info.name: found for info in losses[: 4 * _MOST_LINES] if (found := run.evaluations(info.name))}
        for name in ([name for name in names if name in passes] or list(passes))[:_MOST_LINES]:
            own += line(run, f"{name}, evaluation", passes[name], "passes")
        lines += own
    return Chart("Loss", lines, marks, aligned=True)


def rate_chart(runs: Sequence[Run], marks: Sequence[Mark]) -> Chart:
    lines = [
        found
        for run in runs
        for info in run.of_kind(Kind.LEARNING_RATE)[:_MOST_LINES]
        for found in line(run, info.name.removeprefix(PREFIX), run.series(info.name, VALUE))
    ]
    return Chart("Learning rate", lines, marks, from_zero=True)


def metric_charts(runs: Sequence[Run]) -> list[Chart]:
    """The first few metrics. The list of tensors has all."""
    infos = [info for run in runs for info in run.of_kind(Kind.METRIC, Kind.SCALAR)]
    names = {info.name.removeprefix(PREFIX): info.name for info in sorted(infos, key=is_logged)}
    wanted = dict.fromkeys([GRADIENT_NORM.name, *(names[name] for name in telling_metrics(names))])
    return list(islice(filter(None, (metric_chart(runs, name) for name in wanted)), _MOST_METRICS))


def metric_chart(runs: Sequence[Run], name: str, marks: Sequence[Mark] = ()) -> Chart:
    lines = []
    for run in runs:
        if run.trial.has_tensor(name) and run.reading(name).is_scalar:
            lines += line_with_trend(run, "", run.series(name, VALUE))
            lines += line(run, "evaluation", run.evaluations(name), "passes")
    return Chart(name.removeprefix(PREFIX), lines, marks, span=[step for run in runs for step in run.span])


def _of_workers(run: Run, name: str, workers: Sequence[str]) -> list[Line]:
    holders = workers_with(run.trial, name)
    if len(workers := [worker for worker in workers if worker in holders]) < 2:
        return line_with_trend(run, name, run.series(name, VALUE))
    return [found for worker in workers for found in line_with_trend(run, worker, run.series(name, VALUE, worker))]
