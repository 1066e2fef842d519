"""SageMaker's rules for XGBoost. They take LightGBM's trials too."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tensortap.core.boosting import DEPTH
from tensortap.trials.analysis.record import record_of
from tensortap.trials.boosting import is_boosting
from tensortap.trials.rules import charts
from tensortap.trials.rules.boosting import GAINS
from tensortap.trials.rules.finding import Finding
from tensortap.trials.rules.rule import CannotRun, Need, need
from tensortap.trials.rules.sagemaker.base import COLLECTION, BuiltIn
from tensortap.trials.rules.sagemaker.parameters import Count, Patterns, Share
from tensortap.trials.rules.sagemaker.run import RuleData, StepValues
from tensortap.trials.words import joined, percent

#: The first few trees use few features, so a running job is judged only after this many rounds.
_SETTLING_ROUNDS = 20
_REPORT_INTERVAL = 5


def _require_rounds(run: RuleData) -> None:
    if not is_boosting(record_of(run.trial)):
        raise CannotRun("The trial has no boosting round. This rule is for XGBoost and LightGBM.")
    if run.is_live and run.trial.step_count(run.mode) < _SETTLING_ROUNDS:
        raise CannotRun(f"A running job is judged after {_SETTLING_ROUNDS} rounds.")


@dataclass(eq=False)
class FeatureImportanceOverweight(BuiltIn):
    charts = GAINS

    threshold: Share = 0.8
    nfeatures: Count = 3
    tensor_regex: Patterns = (re.compile(".*feature_importance/weight"),)

    def data(self) -> Iterator[Need]:
        yield need("feature_importance", save_interval="auto")

    def faults(self, run: RuleData) -> Iterator[Finding]:
        _require_rounds(run)
        names = run.require(run.selected(self.tensor_regex), "mean", "feature importance")
        series = {name: run.series(name, "mean") for name in names}
        step = max(one.steps[-1] for one in series.values())
        latest = {name: float(one.values[-1]) for name, one in series.items() if one.steps[-1] == step}
        top = sorted(latest, key=latest.__getitem__, reverse=True)[: self.nfeatures]
        share = sum(latest[name] for name in top) / (sum(latest.values()) or 1)
        if share > self.threshold:
            features = joined([name.split("/", 2)[-1] for name in top])
            yield Finding(
                f"{percent(share)} of the feature importance at round {step} goes to {features}, which is over "
                f"{percent(self.threshold)}.",
                "Check that none of these leaks the target. To spread the splits, sample the columns.",
                step,
                features,
            )


@dataclass(eq=False)
class TreeDepth(BuiltIn):
    charts = (charts.LOSS,)

    depth: Count = 4

    def data(self) -> Iterator[Need]:
        yield need(COLLECTION, include_regex=[f"^{DEPTH}$"], save_interval="auto")

    def faults(self, run: RuleData) -> Iterator[Finding]:
        _require_rounds(run)
        depths = self._depths(run)
        if depths.values.max() < self.depth:
            yield Finding(
                f"The deepest tree of {len(depths.steps)} sampled rounds has depth {depths.values.max():g}, less than "
                f"{self.depth}.",
                "If the model underfits, raise max_depth or num_leaves, or lower gamma and min_child_weight.",
                where=DEPTH,
            )

    def _depths(self, run: RuleData) -> StepValues:
        """smdebug saved only the nodes. Each names its children, after their parents."""
        if run.trial.has_tensor(DEPTH) or not run.trial.has_tensor("trees/ID"):
            return run.series(run.require(run.selected((re.compile(f"^{DEPTH}$"),)), "mean", "tree")[0], "mean")
        steps = run.trial.tensor("trees/ID").steps(run.mode)
        deepest = []
        for step in steps:
            levels: dict[str, int] = {}
            columns = (run.trial.tensor(f"trees/{name}").value(step, run.mode).tolist() for name in ("ID", "Yes", "No"))
            for node, yes, no in zip(*columns, strict=True):
                if yes != "nan":
                    levels[yes] = levels[no] = levels.get(node, 0) + 1
            deepest.append(max(levels.values(), default=0))
        return StepValues(np.array(steps), np.array(deepest, np.float64))


@dataclass(eq=False)
class CreateXgboostReport(BuiltIn):
    """Finds nothing. It saves what SageMaker's report shows, for `tensortap report`."""

    def data(self) -> Iterator[Need]:
        yield need("hyperparameters", save_interval="off", save_steps=[0])
        for name in ("metrics", "feature_importance", "predictions", "labels"):
            yield need(name, save_interval=_REPORT_INTERVAL)

    def faults(self, run: RuleData) -> Iterator[Finding]:
        _require_rounds(run)
        yield from ()
