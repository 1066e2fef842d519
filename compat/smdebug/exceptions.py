from tensortap.core.errors import ConfigError as InvalidCollectionConfiguration
from tensortap.core.errors import ConfigError as SMDebugCustomerError
from tensortap.core.errors import ConfigError as SMDebugValueError
from tensortap.core.errors import FormatError as IndexReaderException
from tensortap.core.errors import (
    InsufficientInformationForRuleInvocation,
    InvalidWorker,
    NoMoreData,
    NoMoreProfilerData,
    RuleEvaluationConditionMet,
    ShapeUnavailableForStep,
    SMDebugNotImplementedError,
    SMDebugRuntimeError,
    SMDebugTypeError,
    StepNotYetAvailable,
    StepUnavailable,
    TensorUnavailable,
    TensorUnavailableForStep,
)
from tensortap.core.errors import TensortapError as SMDebugError
from tensortap.core.errors import TrialNotFound as MissingCollectionFiles

__all__ = [
    "IndexReaderException",
    "InsufficientInformationForRuleInvocation",
    "InvalidCollectionConfiguration",
    "InvalidWorker",
    "MissingCollectionFiles",
    "NoMoreData",
    "NoMoreProfilerData",
    "RuleEvaluationConditionMet",
    "SMDebugCustomerError",
    "SMDebugError",
    "SMDebugNotImplementedError",
    "SMDebugRuntimeError",
    "SMDebugTypeError",
    "SMDebugValueError",
    "ShapeUnavailableForStep",
    "StepNotYetAvailable",
    "StepUnavailable",
    "TensorUnavailable",
    "TensorUnavailableForStep",
]
