"""SageMaker Debugger's built-in rules, under their names and parameters. docs/rules.md says how they differ."""

from tensortap.trials.rules.sagemaker.activations import DeadRelu, SaturatedActivation
from tensortap.trials.rules.sagemaker.base import BuiltIn
from tensortap.trials.rules.sagemaker.boosting import CreateXgboostReport, FeatureImportanceOverweight, TreeDepth
from tensortap.trials.rules.sagemaker.classes import ClassImbalance, Confusion
from tensortap.trials.rules.sagemaker.initialization import PoorWeightInitialization
from tensortap.trials.rules.sagemaker.inputs import CheckInputImages, NLPSequenceRatio
from tensortap.trials.rules.sagemaker.losses import LossNotDecreasing, Overfit, Overtraining
from tensortap.trials.rules.sagemaker.profiler import PROFILER_RULES
from tensortap.trials.rules.sagemaker.runs import SimilarAcrossRuns, StalledTrainingRule
from tensortap.trials.rules.sagemaker.tensors import AllZero, ExplodingTensor, TensorVariance, UnchangedTensor
from tensortap.trials.rules.sagemaker.updates import VanishingGradient, WeightUpdateRatio

RULES: tuple[type[BuiltIn], ...] = (
    AllZero,
    CheckInputImages,
    ClassImbalance,
    Confusion,
    CreateXgboostReport,
    DeadRelu,
    ExplodingTensor,
    FeatureImportanceOverweight,
    LossNotDecreasing,
    NLPSequenceRatio,
    Overfit,
    Overtraining,
    PoorWeightInitialization,
    SaturatedActivation,
    SimilarAcrossRuns,
    StalledTrainingRule,
    TensorVariance,
    TreeDepth,
    UnchangedTensor,
    VanishingGradient,
    WeightUpdateRatio,
    *PROFILER_RULES,
)

__all__ = ["PROFILER_RULES", "RULES", "BuiltIn"]
