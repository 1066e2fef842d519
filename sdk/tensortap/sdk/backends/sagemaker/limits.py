"""Holds a request to the limits in botocore's model of the API. botocore itself checks only types and least sizes."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from botocore.validate import ParamValidator

from tensortap.core.errors import ConfigError, did_you_mean

#: Our argument for each member of the request whose name differs by more than its spelling.
_ARGUMENTS = {
    "TrainingJobName": "job_name",
    "HyperParameters": "hyperparameters",
    "Environment": "environment",
    "Tags": "tags",
    "InputDataConfig": "inputs",
    "RoleArn": "role",
    "TrainingImage": "image_uri",
    "TrainingInputMode": "input_mode",
    "MetricDefinitions": "metric_definitions",
    "InstanceType": "instance_type",
    "VolumeKmsKeyId": "volume_kms_key",
    "KmsKeyId": "output_kms_key",
    "KeepAlivePeriodInSeconds": "keep_alive_period_in_seconds",
    "S3OutputPath": "output_path",
    "RetryStrategy": "max_retry_attempts",
    "ExperimentConfig": "experiment_config",
    "TrainingPlanArn": "training_plan",
    "Subnets": "subnets",
    "SecurityGroupIds": "security_group_ids",
}
_ADVICE = {
    "hyperparameters": " Put large settings in a file of source_dir. tensortap adds up to ten of its own.",
    "environment": " Put large settings in a file of source_dir.",
    "inputs": " tensortap adds one channel of its own.",
    "instance_type": " For a new type, upgrade botocore.",
}
#: The model's patterns are Java's.
_CLASSES = {r"\p{L}\p{Z}\p{N}": r"\w ", r"\p{Alnum}": "a-zA-Z0-9"}


def check_request(request: Mapping[str, Any], model: Any) -> None:
    """Errors show names, but never the value of a hyperparameter or a variable, which may be a secret."""
    shape = model.operation_model("CreateTrainingJob").input_shape
    report = ParamValidator().validate(request, shape)
    problems = report.generate_report().splitlines() if report.has_errors() else list(_problems(request, shape, ""))
    if problems:
        raise ConfigError(f"SageMaker would refuse this job. {' '.join(problems)}")


def _problems(value: Any, shape: Any, where: str) -> Iterator[str]:
    most = shape.metadata.get("max")
    advice = _ADVICE.get(where.partition("[")[0], "")
    size = len(value) if hasattr(value, "__len__") else value
    if most is not None and size > most:
        unit = {"string": " characters", "list": " entries", "map": " entries"}.get(shape.type_name, "")
        yield f"{where} {'has' if unit else 'is'} {size}{unit}, and the limit is {most}.{advice}"
    elif shape.type_name == "structure":
        for name, member in value.items():
            yield from _problems(member, shape.members[name], _ARGUMENTS.get(name, f"{where}.{name}".lstrip(".")))
    elif shape.type_name == "list":
        for number, member in enumerate(value):
            yield from _problems(member, shape.member, f"{where}[{number}]")
    elif shape.type_name == "map":
        for name, member in value.items():
            yield from _problems(name, shape.key, f"The name {name[:40]!r} in {where}")
            yield from _problems(member, shape.value, f"{where}[{name!r}]")
    elif (known := shape.metadata.get("enum")) and value not in known:
        yield f"{where} is {value!r}, which it does not know.{did_you_mean(value, known)}{advice}"
    elif (pattern := shape.metadata.get("pattern")) and not _matches(pattern, value):
        yield f"{where} does not have the form {pattern}."


def _matches(pattern: str, text: str) -> bool:
    for java, python in _CLASSES.items():
        pattern = pattern.replace(java, python)
    try:
        return bool(re.fullmatch(pattern, text))
    except re.error:  # then the service is the judge
        return True
