"""The adapter for XGBoost. `train`, `cv` and the scikit-learn classes all run their rounds through one class."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import xgboost
from xgboost.callback import CallbackContainer, EarlyStopping

from tensortap.core.format.events.boosting import BoostingEvent
from tensortap.injector.boosting.attempts import Attempts
from tensortap.injector.boosting.data import Data, DataSet, checksums
from tensortap.injector.boosting.rounds import Rounds
from tensortap.injector.boosting.rows import Rows, of_picked, pick, rows_of
from tensortap.injector.patches import patch
from tensortap.injector.session import Session
from tensortap.injector.xgboost.model import XGBoostModel, latest_scores

Function = Callable[..., Any]


def attach(session: Session) -> ExitStack:
    with ExitStack() as undo:
        patches = _Patches(Attempts.of(session, undo))
        patch(undo, CallbackContainer, "before_iteration", patches.before_iteration)
        patch(undo, CallbackContainer, "after_iteration", patches.after_iteration)
        patch(undo, CallbackContainer, "after_training", patches.after_training)
        patch(undo, xgboost.Booster, "update", patches.update)
        patch(undo, xgboost.QuantileDMatrix, "__init__", patches.quantile_matrix)
        return undo.pop_all()


def rank_and_size() -> tuple[int, int]:
    return xgboost.collective.get_rank(), xgboost.collective.get_world_size()


class _Patches:
    def __init__(self, attempts: Attempts) -> None:
        self._attempts = attempts
        self._models: weakref.WeakKeyDictionary[Any, XGBoostModel] = weakref.WeakKeyDictionary()
        self._rows: weakref.WeakKeyDictionary[Any, Rows | None] = weakref.WeakKeyDictionary()

    def before_iteration(self, original: Function) -> Function:
        @functools.wraps(original)
        def before_iteration(container: Any, model: Any, epoch: int, dtrain: Any, evals: Any) -> Any:
            if container not in self._models:
                self._attempts.guard("Models of xgboost", self._begin, container, model, dtrain, evals or ())
            stops = original(container, model, epoch, dtrain, evals)
            self._attempts.run(container, lambda rounds: setattr(rounds, "is_in_round", not stops))
            return stops

        return before_iteration

    def after_iteration(self, original: Function) -> Function:
        @functools.wraps(original)
        def after_iteration(container: Any, model: Any, epoch: int, dtrain: Any, evals: Any) -> Any:
            def end_round(rounds: Rounds) -> None:
                data = functools.partial(self._data, model, dtrain, evals or ())
                rounds.end_round(self._models[container], latest_scores(container.history), data)

            stops = original(container, model, epoch, dtrain, evals)
            self._attempts.run(container, end_round)
            return stops

        return after_iteration

    def after_training(self, original: Function) -> Function:
        @functools.wraps(original)
        def after_training(container: Any, model: Any) -> Any:
            self._attempts.run(container, lambda rounds: rounds.end_training(self._models[container]))
            self._attempts.end(container)
            self._models.pop(container, None)
            return original(container, model)

        return after_training

    def update(self, original: Function) -> Function:
        @functools.wraps(original)
        def update(*args: Any, **kwargs: Any) -> Any:
            self._attempts.note_own_loop()
            return original(*args, **kwargs)

        return update

    def quantile_matrix(self, original: Function) -> Function:
        """Such a matrix keeps only the bins of its values, so its rows are looked at as it is made."""

        @functools.wraps(original)
        def __init__(matrix: Any, *args: Any, **kwargs: Any) -> None:
            original(matrix, *args, **kwargs)
            table = args[0] if args else kwargs["data"]
            self._rows[matrix] = self._attempts.guard("The rows of some data sets", rows_of, table)

        return __init__

    def _begin(self, container: Any, model: Any, dtrain: Any, evals: Any) -> None:
        if container.is_cv:
            self._models[container] = XGBoostModel(model, model.cvfolds[0].dtrain, model.cvfolds[0].dtest)
        else:
            self._models[container] = XGBoostModel(model, dtrain, evals[-1][0] if evals else None)
        facts = BoostingEvent(
            library="xgboost",
            earlier_rounds=0 if container.is_cv else model.num_boosted_rounds(),
            stops_early=any(isinstance(callback, EarlyStopping) for callback in container.callbacks),
        )
        place = rank_and_size()  # by the time that the trial is written, the group may be gone
        held_out = checksums(matrix.get_label() for matrix, _ in evals if matrix is not dtrain)
        self._attempts.begin(container, facts, held_out, lambda: place)

    def _data(self, model: Any, dtrain: Any, evals: Any) -> Data:
        training = self._data_set(dtrain)
        if hasattr(model, "cvfolds"):
            fold = self._data_set(model.cvfolds[0].dtrain), self._data_set(model.cvfolds[0].dtest)
            return Data(training, {"train": training, "test": training}, fold)
        return Data(training, {name: training if one is dtrain else self._data_set(one) for one, name in evals})

    def _data_set(self, matrix: Any) -> DataSet:
        if matrix not in self._rows:
            self._rows[matrix] = _rows_in(matrix)
        labels = matrix.get_label()
        count = matrix.num_row()
        return DataSet(
            labels.reshape(count, -1) if labels.size > count else labels, matrix.get_weight(), self._rows[matrix]
        )


def _rows_in(matrix: Any) -> Rows | None:
    """None for a matrix that has only bins, or whose rows are in external memory."""
    if type(matrix).__name__.endswith("QuantileDMatrix") or not (count := matrix.num_row()):
        return None
    picked = pick(count, matrix.num_nonmissing())
    try:
        return of_picked(count, picked, matrix.slice(picked, allow_groups=True).get_data())
    except xgboost.core.XGBoostError:
        return None
