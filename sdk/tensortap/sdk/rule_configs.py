"""SageMaker's built-in rules, for `Rule.sagemaker` and `ProfilerRule.sagemaker`, and the actions of rules."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NoReturn

from tensortap.core.errors import ConfigError, did_you_mean
from tensortap.sdk.debugger.actions import SMS as SMS
from tensortap.sdk.debugger.actions import ActionList as ActionList
from tensortap.sdk.debugger.actions import Email as Email
from tensortap.sdk.debugger.actions import StopTraining as StopTraining
from tensortap.sdk.debugger.actions import Webhook as Webhook


def _factory(rule: str) -> Callable[[], dict[str, Any]]:
    return lambda: {
        "DebugRuleConfiguration": {"RuleConfigurationName": rule, "RuleParameters": {"rule_to_invoke": rule}}
    }


all_zero = _factory("AllZero")
check_input_images = _factory("CheckInputImages")
class_imbalance = _factory("ClassImbalance")
confusion = _factory("Confusion")
create_xgboost_report = _factory("CreateXgboostReport")
dead_relu = _factory("DeadRelu")
exploding_tensor = _factory("ExplodingTensor")
feature_importance_overweight = _factory("FeatureImportanceOverweight")
loss_not_decreasing = _factory("LossNotDecreasing")
nlp_sequence_ratio = _factory("NLPSequenceRatio")
overfit = _factory("Overfit")
overtraining = _factory("Overtraining")
poor_weight_initialization = _factory("PoorWeightInitialization")
saturated_activation = _factory("SaturatedActivation")
similar_across_runs = _factory("SimilarAcrossRuns")
stalled_training_rule = _factory("StalledTrainingRule")
tensor_variance = _factory("TensorVariance")
tree_depth = _factory("TreeDepth")
unchanged_tensor = _factory("UnchangedTensor")
vanishing_gradient = _factory("VanishingGradient")
weight_update_ratio = _factory("WeightUpdateRatio")


class _ProfilerRuleConfig:
    """Takes the parameters of the profiler rule of its name, in SageMaker's order or by name."""

    def __init__(self, *values: Any, **parameters: Any) -> None:
        from tensortap.trials.rules.sagemaker import PROFILER_RULES

        self.rule_name = type(self).__name__
        rule = next(one for one in PROFILER_RULES if one.__name__ == self.rule_name)
        names = [one.name for one in sorted(dataclasses.fields(rule), key=lambda one: bool(one.kw_only))]
        if len(values) > len(names):
            raise ConfigError(f"{self.rule_name} takes at most {len(names)} parameters: {', '.join(names)}.")
        parameters = {**dict(zip(names, values, strict=False)), **parameters}
        rule.configured(parameters)
        self.rule_parameters = {**parameters, "rule_to_invoke": self.rule_name}


class BatchSize(_ProfilerRuleConfig): ...


class CPUBottleneck(_ProfilerRuleConfig): ...


class Dataloader(_ProfilerRuleConfig): ...


class GPUMemoryIncrease(_ProfilerRuleConfig): ...


class IOBottleneck(_ProfilerRuleConfig): ...


class LoadBalancing(_ProfilerRuleConfig): ...


class LowGPUUtilization(_ProfilerRuleConfig): ...


class MaxInitializationTime(_ProfilerRuleConfig): ...


class OverallFrameworkMetrics(_ProfilerRuleConfig): ...


class OverallSystemUsage(_ProfilerRuleConfig): ...


class ProfilerReport(_ProfilerRuleConfig): ...


class StepOutlier(_ProfilerRuleConfig): ...


def __getattr__(name: str) -> NoReturn:
    known = [one for one, value in globals().items() if callable(value) and not one.startswith("_")]
    raise AttributeError(f"rule_configs has no {name!r}.{did_you_mean(name, known)}")
