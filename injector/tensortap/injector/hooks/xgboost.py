"""smdebug's explicit hook for XGBoost. It is a callback of `train`, and a step is a round."""

from __future__ import annotations

import csv
import os
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

import numpy as np
import xgboost

from tensortap.core.boosting import info_by_name
from tensortap.core.config import Config
from tensortap.core.errors import ConfigError, SMDebugTypeError
from tensortap.core.format.events.boosting import BoostingEvent
from tensortap.core.kinds import Kind, TensorInfo
from tensortap.injector.boosting.config import INTERVAL, with_boosting_interval
from tensortap.injector.boosting.model import (
    Tensors,
    TextOps,
    importance_tensors,
    is_text,
    setting_tensors,
    shape_tensors,
)
from tensortap.injector.console import say
from tensortap.injector.hooks.base import BaseHook, Path
from tensortap.injector.hooks.collection import Collection
from tensortap.injector.hooks.current import del_hook, set_hook
from tensortap.injector.hooks.entries import Entry, HostOps, Ops
from tensortap.injector.hooks.reduction_config import ReductionConfig
from tensortap.injector.hooks.save_config import SaveConfig
from tensortap.injector.recording.readings import Reading
from tensortap.injector.recording.selection import Form
from tensortap.injector.xgboost import rank_and_size
from tensortap.injector.xgboost.model import XGBoostModel, latest_scores

__all__ = ["Collection", "Hook", "del_hook", "get_hook", "set_hook"]

_FORMATS = {"csv": "csv", "text/csv": "csv", "libsvm": "libsvm", "text/libsvm": "libsvm", "text/x-libsvm": "libsvm"}
#: The argument without which a collection stays empty.
_NEEDS = {
    "predictions": "validation_data",
    "labels": "validation_data",
    "average_shap": "train_data",
    "full_shap": "train_data",
}


class _Ops(HostOps):
    def read(self, tensor: Any, form: Form, unit_axis: int) -> Reading:
        if is_text(tensor):
            return TextOps().read(tensor, form, unit_axis)
        return super().read(tensor, form, unit_axis)

    def single(self, tensor: Any) -> Reading | None:
        return None if is_text(tensor) else super().single(tensor)


class Hook(BaseHook[Collection], xgboost.callback.TrainingCallback):  # type: ignore[misc]
    """Pass it in `callbacks`. Automatic capture stops then, if it was on.

    Args:
        hyperparameters: What the collection `hyperparameters` holds. By default, the model's main settings.
        train_data: For SHAP values: a `DMatrix`, or a file's path and `csv` or `libsvm`. Labels are the first column.
        validation_data: The same, for `predictions` and `labels`.
    """

    _collection_class = Collection
    _framework = "xgboost"
    _standard = ("all", "default", "metrics", "losses", "hyperparameters", "feature_importance", "trees", *_NEEDS)
    _saved_by_default = ("metrics",)
    _kinds = (("metrics", frozenset({Kind.METRIC, Kind.LOSS})),)

    def __init__(
        self,
        out_dir: Path | None = None,
        export_tensorboard: bool = False,
        tensorboard_dir: Path | None = None,
        dry_run: bool = False,
        reduction_config: ReductionConfig | None = None,
        save_config: Any = None,
        include_regex: Iterable[str] | None = None,
        include_collections: Iterable[Any] | None = None,
        save_all: bool = False,
        include_workers: str = "one",
        hyperparameters: Mapping[str, Any] | None = None,
        train_data: Any = None,
        validation_data: Any = None,
    ) -> None:
        self.hyperparameters = hyperparameters
        self.train_data = _matrix(train_data, "train_data")
        self.validation_data = _matrix(validation_data, "validation_data")
        self._model: XGBoostModel | None = None
        if reduction_config is not None:
            say("the XGBoost hook saves whole values, so its reduction_config is ignored.")
        super().__init__(
            out_dir,
            export_tensorboard,
            tensorboard_dir,
            dry_run,
            None,
            SaveConfig(save_interval=INTERVAL) if save_config is None else save_config,
            include_regex,
            include_collections,
            save_all,
            include_workers,
        )

    def before_training(self, model: Any) -> Any:
        if self._take_over():
            training = _matrix(self.train_data, "train_data")
            self._model = XGBoostModel(model, training, _matrix(self.validation_data, "validation_data"))
            for name, argument in _NEEDS.items():
                if name in self.include_collections and getattr(self, argument) is None:
                    self._warn(f"Collection {name}", f"Give the hook its {argument}.")
        return model

    def after_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        if self.dry_run or self._model is None:
            return False
        steps = self._steps
        steps.begin(self._mode)
        if steps.step is None:
            return False
        self._session.recorder().note(BoostingEvent(library="xgboost", step=0))
        steps.add_waiting()
        scores = [(f"{score.data_set}-{score.metric}", score.value) for score in latest_scores(evals_log)]
        for name, value in chain(scores, self._tensors(self._model)):
            steps.add(Entry(_info(name), np.atleast_1d(value)))
        return False

    def after_training(self, model: Any) -> Any:
        self._model = None
        return model

    def _tensors(self, model: XGBoostModel) -> Tensors:
        steps = self._steps
        if steps.wants(frozenset([Kind.HYPERPARAMETER])):
            yield from setting_tensors(self.hyperparameters or model.settings())
        if steps.wants(frozenset([Kind.FEATURE_IMPORTANCE])):
            importances = model.importances()
            yield from importance_tensors(importances, importances.get("weight", ()))
        if steps.wants(frozenset([Kind.TREE])):
            yield from shape_tensors(model.latest_trees())
        if steps.wants(frozenset([Kind.TREE, Kind.LABEL, Kind.PREDICTION, Kind.AVERAGE_SHAP, Kind.FULL_SHAP])):
            yield from model.on_request(lambda names: any(steps.is_due(_info(name)) for name in names))

    def _adopt(self, config: Config) -> None:
        super()._adopt(with_boosting_interval(config))

    def _make_ops(self) -> Ops:
        return _Ops()

    def _locate(self) -> tuple[int, int]:
        return rank_and_size()


def get_hook(json_config_path: Path | None = None) -> Hook | None:
    """The latest hook, else the running one, else one from a JSON config if there is any."""
    return Hook._get(json_config_path, True)


def _info(name: str) -> TensorInfo:
    return info_by_name(name) or TensorInfo(name, Kind.METRIC)


def _matrix(data: Any, argument: str) -> Any:
    if data is None or isinstance(data, xgboost.DMatrix):
        return data
    if not (isinstance(data, tuple) and len(data) == 2 and str(data[1] or "libsvm").lower() in _FORMATS):
        raise SMDebugTypeError(f"{argument} is a {type(data).__name__}. Give a DMatrix, or (path, 'csv' or 'libsvm').")
    path = os.path.expanduser(data[0])
    if not os.path.isfile(path):
        raise ConfigError(f"{argument} names {path}, which is no file. Give a file on this machine, or a DMatrix.")
    if _FORMATS[str(data[1] or "libsvm").lower()] == "libsvm":
        return xgboost.DMatrix(f"{path}?format=libsvm")
    try:
        with open(path, encoding="utf-8-sig") as file:
            lines = [line for line in file if line.strip()]
        delimiter = csv.Sniffer().sniff("".join(lines[:1]), ",;\t| ").delimiter
        table = np.array(
            [[float(cell.strip() or "nan") for cell in row] for row in csv.reader(lines, delimiter=delimiter)]
        )
    except (ValueError, csv.Error) as error:
        raise ConfigError(
            f"Cannot read {path}, the {argument}: {error}. It must be UTF-8 with no header, the label first, and "
            "as many numbers in each row."
        ) from None
    return xgboost.DMatrix(table[:, 1:], label=table[:, 0])
