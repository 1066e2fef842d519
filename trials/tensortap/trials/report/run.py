"""A trial as the report sees it: along one axis of steps, with its tensors in execution order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

from tensortap.core.errors import FormatError
from tensortap.core.kinds import Kind, TensorInfo
from tensortap.core.modes import ModeKeys
from tensortap.trials.analysis.evaluations import evaluation_curve
from tensortap.trials.analysis.stored import is_named_like_a_matrix, timeline_of, training_mode
from tensortap.trials.analysis.tensor_series import Series, TensorSeries, spread
from tensortap.trials.diagnosis import diagnose
from tensortap.trials.logged import PREFIX, is_logged, logged_metrics
from tensortap.trials.reader.series import VALUE
from tensortap.trials.text import by_numbers
from tensortap.trials.trial import Trial

_MOST_WORKERS = 8


class Run:
    """A trial as the report draws it.

    Attributes:
        number: 0, or 1 for the other run of a comparison.
        label: What tells it from the other run. Empty if there is none.
        mode: That of the steps along the axis: of training, if there was any.
        longest: The last step of this run or of the other, whichever is later.
        unreadable: Why, for each thing that turned out to be damaged.
    """

    def __init__(self, trial: Trial, number: int, label: str) -> None:
        self.diagnosis = diagnose(trial)
        self.trial = trial = trial.with_health_record()
        self.number = number
        self.label = label
        self.unreadable: dict[str, str] = {}
        training = training_mode(trial)
        self.mode = training if trial.step_count(training) else next(iter(trial.modes()), training)
        infos = [trial.tensor(name).info for name in trial.tensor_names()]
        infos.sort(
            key=lambda info: (info.order, bool(info.parameter), not is_named_like_a_matrix(info), by_numbers(info.name))
        )
        models = {model: place for place, model in enumerate(dict.fromkeys(info.model for info in infos))}
        self.tensors = sorted(infos, key=lambda info: models[info.model])
        self.incident = trial.incident()
        self.longest = self.span[1]

    def labelled(self, text: str) -> str:
        return ": ".join(filter(None, [self.label, text]))

    def of_kind(self, *kinds: Kind) -> list[TensorInfo]:
        return [info for info in self.tensors if info.kind in kinds]

    def reading(self, name: str, worker: str | None = None, mode: ModeKeys | None = None) -> TensorSeries:
        return TensorSeries(self.trial.tensor(name), mode or self.mode, worker, len(self.tensors))

    def series(self, name: str, statistic: str, worker: str | None = None, mode: ModeKeys | None = None) -> Series:
        with self.surviving(name):
            if statistic == VALUE and worker is None and mode is None and name in self._logged:
                return self._logged[name]
            return self.reading(name, worker, mode).series(statistic)
        return Series()

    @contextmanager
    def surviving(self, what: str) -> Iterator[None]:
        try:
            yield
        except FormatError as error:
            self.unreadable.setdefault(what, str(error))

    @cached_property
    def _logged(self) -> dict[str, Series]:
        """The script's own metrics, with also the values that it logged during an evaluation."""
        with self.surviving("The script's metrics"):
            return {PREFIX + name: Series(one.steps, one.values) for name, one in logged_metrics(self.trial).items()}
        return {}

    @cached_property
    def workers(self) -> list[str]:
        """The few workers that are drawn, among them the one on which a NaN began."""
        drawn = {*_some(self.trial.workers()), self.incident.worker if self.incident else ""}
        return [worker for worker in self.trial.workers() if worker in drawn]

    @cached_property
    def span(self) -> tuple[int, int]:
        """The first and the last step of the axis."""
        timeline = timeline_of(self.trial)
        steps = timeline.select(timeline.keys, self.mode)[0]
        return (int(steps[0]), max(int(steps[-1]), self.trial.step_count(self.mode) - 1)) if len(steps) else (0, 0)

    def evaluations(self, name: str) -> Series:
        """A scalar's mean over each pass of evaluation, at the training step before that pass."""
        tensor = self.trial.tensor(name)
        if is_logged(tensor.info):
            return Series()
        if self.mode is ModeKeys.TRAIN and ModeKeys.EVAL in self.trial.modes() and tensor.has_statistic("mean"):
            with self.surviving(name):
                return Series(*evaluation_curve(tensor))
        return Series()


def _some(workers: Sequence[str]) -> list[str]:
    return [workers[index] for index in spread(len(workers), _MOST_WORKERS)]
