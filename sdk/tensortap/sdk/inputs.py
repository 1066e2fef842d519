"""A job's input channels."""

from __future__ import annotations

import copy
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tensortap.core.errors import ConfigError
from tensortap.core.stores import is_s3, split_s3
from tensortap.sdk.debugger.official_objects import is_official
from tensortap.sdk.plan import JobPlan, Location, existing

#: Marks the channel that holds `model_uri`.
MODEL_CONTENT_TYPE = "application/x-sagemaker-model"


class TrainingInput:
    """A channel with SageMaker's settings for it. `s3_data` may also be a local folder or file.

    Attributes:
        config: The channel as CreateTrainingJob takes it, less its name.
    """

    def __init__(
        self,
        s3_data: Location,
        distribution: str | None = None,
        compression: str | None = None,
        content_type: str | None = None,
        record_wrapping: str | None = None,
        s3_data_type: str = "S3Prefix",
        *,
        input_mode: str | None = None,
        attribute_names: Sequence[str] | None = None,
        shuffle_config: Any = None,
    ) -> None:
        source = without_none(
            S3DataType=s3_data_type,
            S3Uri=s3_data,
            S3DataDistributionType=distribution or "FullyReplicated",
            AttributeNames=attribute_names,
        )
        self.config = without_none(
            DataSource={"S3DataSource": source},
            CompressionType=compression,
            ContentType=content_type,
            RecordWrapperType=record_wrapping,
            InputMode=input_mode,
            ShuffleConfig=shuffle_config and {"Seed": shuffle_config.seed},
        )


Input = Location | TrainingInput
Inputs = Input | Mapping[str, Input] | None


def without_none(**members: Any) -> dict[str, Any]:
    return {name: value for name, value in members.items() if value is not None}


def named_inputs(inputs: Any) -> dict[str, Any]:
    """The argument of `fit` by channel name. A single input is the channel "training"."""
    if inputs is None:
        return {}
    return dict(inputs) if isinstance(inputs, Mapping) else {"training": inputs}


def plan_channels(inputs: Mapping[str, Any]) -> tuple[dict[str, str], dict[str, dict[str, Any]]]:
    """The plan's `channels` and `channel_settings`."""
    paths = {}
    settings = {}
    for name, given in inputs.items():
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]{0,63}", name, re.ASCII):
            raise ConfigError(f"{name!r} cannot name a channel. Use up to 64 letters, digits, hyphens and underscores.")
        if not _has_config(given):
            paths[name] = _channel_path(name, given)
            continue
        settings[name] = copy.deepcopy(given.config)
        sources = settings[name]["DataSource"]
        if "S3DataSource" in sources:
            paths[name] = _channel_path(name, sources["S3DataSource"].pop("S3Uri"))
        elif "FileDataSource" in sources:
            paths[name] = _channel_path(name, sources.pop("FileDataSource")["FileUri"])
    return paths, settings


def _has_config(given: object) -> bool:
    official = ("TrainingInput", "FileSystemInput", "file_input")
    return isinstance(given, TrainingInput) or any(is_official(given, name) for name in official)


def _channel_path(name: str, given: Location) -> str:
    path = existing(given, f"The channel {name!r}")
    is_folder = is_s3(path) and os.fspath(given).endswith("/") and split_s3(path)[1]
    return f"{path}/" if is_folder else path  # without the slash, it may be the start of a name


def check_local_channels(plan: JobPlan) -> None:
    """Refuses the settings with which the script would find other data on this machine than on SageMaker."""
    for name, settings in plan.channel_settings.items():
        source = settings.get("DataSource", {}).get("S3DataSource", {})
        asked = {
            "a file system of AWS": name not in plan.channels,
            "Pipe mode": settings.get("InputMode") == "Pipe",
            "a manifest": source.get("S3DataType", "S3Prefix") != "S3Prefix",
            "ShardedByS3Key": plan.hosts > 1 and source.get("S3DataDistributionType") == "ShardedByS3Key",
        }
        if what := next((what for what, is_asked in asked.items() if is_asked), None):
            raise ConfigError(
                f"The channel {name!r} uses {what}, which only SageMaker has. Give a plain path, or an ml.* "
                "instance_type."
            )


def local_channel_configs(plan: JobPlan) -> dict[str, dict[str, str]]:
    """inputdataconfig.json, for a job on this machine."""
    configs = {}
    for name in plan.channels:
        settings = plan.channel_settings.get(name, {})
        told: dict[str, str] = {key: settings[key] for key in ("ContentType", "RecordWrapperType") if key in settings}
        configs[name] = {"TrainingInputMode": "File", **told}
    return configs
