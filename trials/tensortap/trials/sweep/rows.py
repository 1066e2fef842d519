"""Reads what a sweep's table says of one run."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from tensortap.core.errors import TensortapError
from tensortap.core.secrets import Secrets, kept_names
from tensortap.core.stores import Store
from tensortap.trials.analysis.stored import training_mode
from tensortap.trials.diagnosis import Diagnosis, diagnose
from tensortap.trials.diff.settings import settings_of
from tensortap.trials.diff.sides import Side
from tensortap.trials.reader.index import Index
from tensortap.trials.results import Curves, Results, curves_of, results_of
from tensortap.trials.trial import Trial, no_refresh

UNREADABLE = "unreadable"


@dataclass(frozen=True)
class Row:
    """One attempt of a trial.

    Attributes:
        name: The part of the path that tells it from the others.
        status: The trial's, or `unreadable`. `error` then says why, and there is no `diagnosis`.
        steps: The number of training steps.
        settings: Those that differ between the runs. None where this run lacks one.
        sections: All of its settings, by section.
    """

    path: str
    attempt: int | None = None
    name: str = ""
    status: str = UNREADABLE
    error: str = ""
    steps: int | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    results: Results = field(default_factory=Results)
    diagnosis: Diagnosis | None = None
    sections: dict[str, dict[str, Any]] = field(default_factory=dict, repr=False)
    curves: Curves = field(default_factory=Curves, repr=False, compare=False)

    @property
    def verdict(self) -> str:
        return self.diagnosis.label if self.diagnosis else UNREADABLE

    def to_json(self) -> dict[str, Any]:
        return {
            "path": self.path,
            "attempt": self.attempt,
            "name": self.name,
            "status": self.status,
            "steps": self.steps,
            "settings": self.settings,
            **asdict(self.results),
            "verdict": self.verdict,
            "findings": self.diagnosis.to_json()["findings"] if self.diagnosis else [],
            **({"error": self.error} if self.error else {}),
        }


def rows_at(store: Store) -> list[Row]:
    """A row for each model of the trial's last launch. One damaged trial must not hide the others."""
    try:
        last = Trial(Index(store, -1, None))
        earlier = [Trial(Index(store, attempt, None)) for attempt in last.launch_attempts if attempt != last.attempt]
    except TensortapError as error:
        return [Row(store.location, error=str(error))]
    return [row_of(trial) for trial in (*earlier, last)]


def row_of(trial: Trial) -> Row:
    try:
        trial.maybe_refresh()
        with no_refresh(trial):
            return _read(trial)
    except TensortapError as error:
        return Row(trial.path, trial.attempt, error=str(error))


def _read(trial: Trial) -> Row:
    whole = trial.with_health_record()
    curves = curves_of(whole)
    side = Side(whole, next(iter(whole.workers()), ""))
    sections = settings_of(side, Secrets({}, kept_names(trial.metadata)))
    return Row(
        trial.path,
        trial.attempt,
        status=trial.status,
        steps=whole.step_count(training_mode(whole)),
        results=results_of(whole, curves),
        diagnosis=diagnose(trial),
        sections={section: settings for section, settings in sections.items() if settings is not None},
        curves=curves,
    )
