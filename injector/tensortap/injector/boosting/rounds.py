"""Records one model's boosting rounds, each as a TRAIN step."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from tensortap.core.boosting import info_by_name, is_named_like_training, metric_info
from tensortap.core.format.events.boosting import BoostingEvent, TopFeaturesEvent
from tensortap.core.kinds import Kind
from tensortap.core.modes import ModeKeys
from tensortap.injector.boosting.data import Data, DataSet, explained_alone, explained_by_order
from tensortap.injector.boosting.model import (
    Model,
    Score,
    Tensors,
    TextOps,
    importance_tensors,
    setting_tensors,
    shape_tensors,
)
from tensortap.injector.recording.readings import PendingReadings
from tensortap.injector.recording.recorder import Recorder
from tensortap.injector.recording.run_setup import RunSetup
from tensortap.injector.recording.selection import Slot

_TRAIN = ModeKeys.TRAIN
_OPS = TextOps()
#: Of more features than this, the health record keeps the importances of those with the most gain.
_MOST_FEATURES = 200
_TOP_FEATURES = 5
_MOST_IN_ORDER = 100_000
#: With fewer, as when a curve is fitted, one feature is meant to explain the target.
_FEWEST_FEATURES = 3
_ON_REQUEST = (Kind.TREE, Kind.AVERAGE_SHAP, Kind.FULL_SHAP, Kind.LABEL, Kind.PREDICTION)
_OF_THE_MODEL = (Kind.FEATURE_IMPORTANCE, Kind.HYPERPARAMETER, *_ON_REQUEST)
#: With any other objective, such as the script's own, a log loss is taken of raw scores.
_GIVES_PROBABILITIES = re.compile(r"logistic|^binary$|multi|softmax|entropy")
_DATA = "the checks of the data"


class Rounds:
    """One attempt. It may span several calls of `train`, each going on with the model of the last.

    Attributes:
        is_in_round: Whether a round has begun and not ended. The adapter sets it.
    """

    def __init__(self, recorder: Recorder, facts: BoostingEvent, setup: RunSetup) -> None:
        self.recorder = recorder
        self.facts = facts
        self.is_in_round = False
        self._settings: Mapping[str, Any] = {}
        self._setup = setup
        self._training: DataSet | None = None
        self._training_names: set[str] = set()
        self._slots: dict[Any, Slot] = {}
        self._top_noted_at = 0
        config = recorder.config
        self._requested = {"trees", "feature_importance"} if "all" in config.requested else set(config.requested)
        self._model_collections = recorder.selection.that_may_hold(_OF_THE_MODEL)
        recorder.before_close.append(lambda: setup.remove("trainer", self._settings))  # it outlives the attempt
        recorder.under_way = lambda: _TRAIN if self.is_in_round else None

    @property
    def count(self) -> int:
        return self.recorder.steps_begun(_TRAIN)

    def end_round(self, model: Model, scores: Sequence[Score], data: Callable[[], Data]) -> None:
        recorder = self.recorder
        self.is_in_round = False
        if not self.count:
            self._settings = recorder.guard("the model's settings", model.settings) or {}
            self._setup.add("trainer", self._settings)
            self._training_names = {score.data_set for score in scores if is_named_like_training(score.data_set)}
            recorder.guard(_DATA, self._describe_data, data, scores)
            recorder.note(replace(self.facts, step=0))
            if not scores:
                recorder.gap("Losses and metrics", "The model has no evaluation set. Give it one, to have them judged.")
        step = recorder.begin(_TRAIN, _OPS)
        for score in scores:
            step.readings.add_scalar(self._slot_of(score), (score.value,))
        self._read_model(model, step.readings)
        recorder.commit(step, _OPS)
        if self.count == 1:
            recorder.guard(_DATA, self._note_top_features, model)

    def end_training(self, model: Model) -> None:
        """Adds the last round to the automatic schedule."""
        recorder = self.recorder
        self.is_in_round = False
        if self.count:
            readings = recorder.new_readings(recorder.passed_over(self.count - 1), _OPS)
            self._read_model(model, readings)
            recorder.amend(self.count - 1, readings, _OPS)
            recorder.guard(_DATA, self._note_top_features, model)

    def _slot_of(self, score: Score) -> Slot:
        key = score.data_set, score.metric
        if key not in self._slots:
            info = metric_info(*key, score.is_higher_better is False, score.data_set in self._training_names)
            self._slots[key] = self.recorder.selection.slot(info)
        return self._slots[key]

    def _slot_named(self, name: str) -> Slot:
        if name not in self._slots:
            info = info_by_name(name)
            assert info is not None
            self._slots[name] = self.recorder.selection.slot(info)
        return self._slots[name]

    def _read_model(self, model: Model, readings: PendingReadings) -> None:
        selection = self.recorder.selection
        if not readings.due & self._model_collections:
            return

        def wants(names: Iterable[str]) -> bool:
            slots = map(self._slot_named, names)
            if (first := next(slots, None)) is None or (
                first.info.kind is Kind.TREE and "trees" not in self._requested
            ):
                return False  # the health record has the trees' shape, and not their nodes
            due = readings.due & selection.that_may_hold([first.info.kind]) & ~selection.hidden
            return bool(due) and any(slot.collections & due for slot in chain([first], slots))

        parts: list[tuple[str, Iterable[Kind], Callable[[], Tensors]]] = [
            ("feature importance", [Kind.FEATURE_IMPORTANCE], lambda: self._importances(model)),
            ("the trees' shape", [Kind.TREE], lambda: shape_tensors(model.latest_trees())),
            ("hyperparameters", [Kind.HYPERPARAMETER], lambda: setting_tensors(self._settings)),
            ("SHAP values, predictions and nodes", _ON_REQUEST, lambda: model.on_request(wants)),
        ]
        began = time.perf_counter()
        for part, kinds, tensors in parts:
            if readings.due & selection.that_may_hold(kinds):
                self.recorder.guard(part, self._add, readings, tensors)
        readings.seconds += time.perf_counter() - began

    def _add(self, readings: PendingReadings, tensors: Callable[[], Tensors]) -> None:
        for name, value in tensors():
            if isinstance(value, np.ndarray):
                readings.add(self._slot_named(name), value)
            else:
                readings.add_scalar(self._slot_named(name), (float(value),))

    def _importances(self, model: Model) -> Tensors:
        importances = model.importances()
        features = _by_gain(importances.get("total_gain", {}))
        if len(features) > _MOST_FEATURES and "feature_importance" not in self._requested:
            reason = "Add the collection feature_importance to the config, to keep all."
            self.recorder.gap(f"The importance of features after the first {_MOST_FEATURES} by gain", reason)
            del features[_MOST_FEATURES:]
        return importance_tensors(importances, features)

    def _describe_data(self, look: Callable[[], Data], scores: Sequence[Score]) -> None:
        data = look()
        self._training = data.training
        is_reweighted = self._settings.get("scale_pos_weight", 1) != 1 or self._settings.get("is_unbalance") is True
        is_reweighted |= data.training.is_weighted and not all(one.is_weighted for one in data.evaluation.values())
        objective = str(self._settings.get("objective"))
        is_reweighted |= "quantile" in objective
        gives_probabilities = bool(_GIVES_PROBABILITIES.search(objective))
        self.facts = replace(self.facts, is_reweighted=is_reweighted)
        with np.errstate(all="ignore"):
            events = [
                data.describe(name, [one for one in scores if one.data_set == name], gives_probabilities)
                for name in dict.fromkeys(score.data_set for score in scores)
            ]
        self._training_names = {event.name for event in events if event.is_training}
        for event in events:
            self.recorder.note(event, event.name)

    def _note_top_features(self, model: Model) -> None:
        """Measures them after the first round, for a job that is watched or dies, and then as the rounds double."""
        training = self._training
        if training is None or training.rows is None or training.labels.ndim > 1 or not len(training.labels):
            return
        gains = model.importances().get("total_gain", {}) if self.count >= 2 * self._top_noted_at else {}
        if (total := sum(gains.values())) <= 0:
            return
        self._top_noted_at = self.count
        top = _by_gain(gains)[:_TOP_FEATURES]
        rows = training.rows
        labels = training.labels[rows.picked[: rows.sample.shape[0]]]
        classes = len(np.unique(labels))
        has_classes = int(self._settings.get("num_class") or 0) > 1 or classes <= 2
        names = model.feature_names()
        columns = {name: rows.column(names.index(name)) for name in top if len(names) >= _FEWEST_FEATURES}
        with np.errstate(all="ignore"):
            explained = {name: explained_alone(column, labels, has_classes) for name, column in columns.items()}
            by_order = 0.0 if has_classes else explained_by_order(training.labels[:_MOST_IN_ORDER])
        like_labels = [name for name, column in columns.items() if len(np.unique(column)) <= classes + 1]
        event = TopFeaturesEvent(
            step=self.count - 1,
            gains={name: gains[name] / total for name in top},
            explained=explained,
            like_labels=like_labels if has_classes else [],
            explained_by_order=by_order,
            rows=len(labels),
            has_classes=has_classes,
        )
        self.recorder.note(event, str(self.count))


def _by_gain(gains: Mapping[str, float]) -> list[str]:
    return sorted(gains, key=gains.__getitem__, reverse=True)
