"""The adapter for LightGBM. It adds callbacks to `train` and `cv`, which the scikit-learn classes call too."""

from __future__ import annotations

import functools
import inspect
import math
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import lightgbm
import numpy as np

from tensortap.core.format.events.boosting import BoostingEvent
from tensortap.injector.boosting.attempts import Attempts
from tensortap.injector.boosting.data import Data, DataSet, checksums
from tensortap.injector.boosting.model import Score
from tensortap.injector.boosting.rounds import Rounds
from tensortap.injector.boosting.rows import Rows, rows_of
from tensortap.injector.lightgbm.model import LightGBMModel
from tensortap.injector.patches import patch
from tensortap.injector.session import Session

Function = Callable[..., Any]
RowsByDataset = weakref.WeakKeyDictionary[Any, Rows | None]
#: The patches of the session that is capturing, if any is.
_active: list[_Patches] = []


def attach(session: Session) -> ExitStack:
    with ExitStack() as undo:
        patches = _Patches(Attempts.of(session, undo))
        _active.append(patches)
        undo.callback(_active.remove, patches)
        for name in ("train", "cv"):
            _patch_everywhere(undo, getattr(lightgbm.engine, name))
        patch(undo, lightgbm.Dataset, "construct", patches.construct)
        patch(undo, lightgbm.Booster, "update", patches.update)
        patch(undo, lightgbm.callback.EarlyStopException, "__init__", patches.early_stop)
        return undo.pop_all()


def _patch_everywhere(undo: ExitStack, original: Function) -> None:
    """Replaces `train` or `cv`, also where a notebook has imported it by name before recording began.

    A name that is imported meanwhile keeps the replacement for good, so that is tied to no session.
    """
    place = list(inspect.signature(original).parameters).index("callbacks")

    @functools.wraps(original)
    def train(*args: Any, **kwargs: Any) -> Any:
        is_positional = len(args) > place
        given = args[place] if is_positional else kwargs.get("callbacks")
        if not _active or not isinstance(given, list | tuple | set | None):
            return original(*args, **kwargs)
        with _active[-1].training(given or ()) as callbacks:
            if is_positional:
                return original(*args[:place], callbacks, *args[place + 1 :], **kwargs)
            return original(*args, **{**kwargs, "callbacks": callbacks})

    for module in (lightgbm, lightgbm.engine, lightgbm.sklearn, sys.modules["__main__"]):
        for name in [name for name, value in vars(module).items() if value is original]:
            patch(undo, module, name, lambda _: train)


class _Patches:
    def __init__(self, attempts: Attempts) -> None:
        self._attempts = attempts
        self._rows: RowsByDataset = weakref.WeakKeyDictionary()
        self._thread = threading.local()

    @contextmanager
    def training(self, given: Collection[Any]) -> Iterator[list[Any]]:
        """Gives a call's callbacks. Ours are in front, so LightGBM numbers the script's as it would without them."""
        call = _Call(self._attempts, self._rows, given)
        outer = getattr(self._thread, "call", None)
        self._thread.call = call
        try:
            yield [_callback(call.begin_round, True), _callback(call.end_round, False), *given]
        finally:
            self._thread.call = outer
            self._attempts.end(call)

    def construct(self, original: Function) -> Function:
        """A data set lets go of its table here, so its rows are looked at first."""

        @functools.wraps(original)
        def construct(dataset: Any) -> Any:
            if dataset not in self._rows:
                self._rows[dataset] = self._attempts.guard("The rows of some data sets", rows_of, dataset.data)
            return original(dataset)

        return construct

    def update(self, original: Function) -> Function:
        @functools.wraps(original)
        def update(*args: Any, **kwargs: Any) -> Any:
            self._attempts.note_own_loop()
            return original(*args, **kwargs)

        return update

    def early_stop(self, original: Function) -> Function:
        """This is the last moment at which the model has all its rounds."""

        @functools.wraps(original)
        def __init__(*args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            if (call := getattr(self._thread, "call", None)) is not None:
                call.end_training()

        return __init__


def _callback(work: Callable[[Any], None], before_iteration: bool) -> Any:
    """It runs ahead of the script's callbacks, since early stopping raises."""
    callback = functools.partial(work)
    vars(callback).update(order=-math.inf, before_iteration=before_iteration)
    return callback


class _Call:
    """One call of `train` or `cv`."""

    def __init__(self, attempts: Attempts, rows: RowsByDataset, callbacks: Collection[Any]) -> None:
        self._attempts = attempts
        self._rows = rows
        self._stops_early = any("EarlyStopping" in type(callback).__name__ for callback in callbacks)
        self._model: LightGBMModel | None = None
        self._has_ended = False

    def begin_round(self, env: Any) -> None:
        if env.iteration == env.begin_iteration:
            self._attempts.guard("Models of lightgbm", self._begin, env)
        self._attempts.run(self, self._begin_round)

    def end_round(self, env: Any) -> None:
        def end_round(rounds: Rounds) -> None:
            assert self._model is not None
            rounds.end_round(self._model, _scores(env), lambda: self._data(env.model))

        self._attempts.run(self, end_round)
        if env.iteration == env.end_iteration - 1:
            self.end_training()

    def end_training(self) -> None:
        if (model := self._model) is not None and not self._has_ended:
            self._has_ended = True
            self._attempts.run(self, lambda rounds: rounds.end_training(model))

    def _begin(self, env: Any) -> None:
        self._model = LightGBMModel(env.model, env.params)
        stops_early = self._stops_early or int(env.params.get("early_stopping_round") or 0) > 0
        facts = BoostingEvent(library="lightgbm", earlier_rounds=env.begin_iteration, stops_early=stops_early)
        held_out = checksums(dataset.get_field("label") for dataset in self._model.booster.valid_sets)
        self._attempts.begin(self, facts, held_out)

    def _begin_round(self, rounds: Rounds) -> None:
        assert self._model is not None
        rounds.is_in_round = True
        self._model.begin_round()

    def _data(self, model: Any) -> Data:
        assert self._model is not None
        booster = self._model.booster
        training = self._data_set(booster.train_set)
        named = dict(zip(booster.name_valid_sets, map(self._data_set, booster.valid_sets), strict=True))
        if booster is model:
            return Data(training, {booster._train_data_name: training, **named})
        whole = self._data_set(booster.train_set.reference or booster.train_set)
        return Data(whole, dict.fromkeys(named, whole), (training, named["valid"]))

    def _data_set(self, dataset: Any) -> DataSet:
        rows = self._rows.get(dataset)
        if dataset.used_indices is not None and (whole := self._rows.get(dataset.reference)) is not None:
            rows = whole.only(np.asarray(dataset.used_indices))
        weights = None if dataset.weight is None else np.asarray(dataset.weight)
        return DataSet(np.asarray(dataset.get_field("label")), weights, rows)


def _scores(env: Any) -> list[Score]:
    scores = []
    for name, metric, value, is_higher_better, *_ in env.evaluation_result_list:
        if name == "cv_agg":  # before version 4.6
            name, metric = metric.split(" ", 1) if " " in metric else ("valid", metric)
        scores.append(Score(name, metric, float(value), bool(is_higher_better)))
    return scores
