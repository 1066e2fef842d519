"""A job plan as the arguments of CreateTrainingJob. Nothing here touches the network."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tensortap.containers.contract import hyperparameters as names
from tensortap.containers.contract.layout import DEBUG_HOOK, FILES_CHANNEL, Layout
from tensortap.containers.supervisor.rules.webhook_variables import webhook_variables
from tensortap.core import environment
from tensortap.core.errors import ConfigError
from tensortap.core.stores import is_s3
from tensortap.sdk.backends.cloud import CloudSettings
from tensortap.sdk.inputs import without_none
from tensortap.sdk.plan import JobPlan, locate

KIT = "tensortap.zip"
#: The config and the start of our entry point, as a job sees them.
CONFIG_IN_JOB = (Layout().channel(FILES_CHANNEL) / DEBUG_HOOK).as_posix()
KIT_COMMAND = ("python3", (Layout().channel(FILES_CHANNEL) / KIT).as_posix())
#: The settings that are a member of the request with a single member of its own.
WRAPPED_SETTINGS = {
    "max_retry_attempts": ("RetryStrategy", "MaximumRetryAttempts"),
    "enable_infra_check": ("InfraCheckConfig", "EnableInfraCheck"),
    "enable_remote_debug": ("RemoteDebugConfig", "EnableRemoteDebug"),
    "enable_session_tag_chaining": ("SessionChainingConfig", "EnableSessionTagChaining"),
}


@dataclass(frozen=True)
class S3Inputs:
    """The s3:// paths of a job's inputs.

    Attributes:
        source: A tar file. None when the image holds the code.
        own_files: The folder of the config and the kit. None when the job needs neither.
    """

    source: str | None
    own_files: str | None
    channels: Mapping[str, str]

    @classmethod
    def of(cls, plan: JobPlan) -> S3Inputs:
        if FILES_CHANNEL in {**plan.channels, **plan.channel_settings}:
            raise ConfigError(f"The channel {FILES_CHANNEL!r} is tensortap's own. Choose another name.")
        code_location = plan.cloud["code_location"]
        top = f"{locate(code_location)}/{plan.name}" if code_location else plan.output.removesuffix("/output")
        as_it_is = plan.source is None or (is_s3(plan.source) and not plan.dependencies)
        return cls(
            plan.source if as_it_is else f"{top}/source/sourcedir.tar.gz",
            f"{top}/source/{FILES_CHANNEL}/" if plan.source or plan.trial else None,
            {name: path if is_s3(path) else f"{top}/input/{name}/" for name, path in plan.channels.items()},
        )


def create_request(plan: JobPlan, places: S3Inputs, region: str) -> dict[str, Any]:
    cloud = CloudSettings(**plan.cloud)
    ours = {names.REGION: region, names.SUBMIT_DIRECTORY: places.source}
    # The platform keeps the time, which includes the downloads.
    hyperparameters = {name: text for name, text in plan.hyperparameters.items() if name != names.MAX_RUN}
    channels = [
        _channel(name, places.channels.get(name), plan.channel_settings.get(name, {}))
        for name in {**places.channels, **plan.channel_settings}
    ]
    channels += [_channel(FILES_CHANNEL, places.own_files, {"InputMode": "File"})] if places.own_files else []
    variables = {environment.DISABLE: None if plan.trial else "1", environment.KMS_KEY: cloud.output_kms_key}
    variables |= webhook_variables(plan.debug or {})
    if plan.trial and not plan.source:  # the image's entry point may not be `train`, which would find the config
        variables[environment.CONFIG] = CONFIG_IN_JOB
    # The kit runs in any image. The argument is the platform's usual one, with which ours need no kit.
    entry = {"ContainerEntrypoint": list(KIT_COMMAND), "ContainerArguments": ["train"]}
    wrapped = {
        outer: {inner: value}
        for name, (outer, inner) in WRAPPED_SETTINGS.items()
        if (value := getattr(cloud, name)) is not None
    }
    vpc = {"Subnets": cloud.subnets, "SecurityGroupIds": cloud.security_group_ids}
    checkpoints = {"S3Uri": plan.checkpoints, "LocalPath": plan.container_checkpoints}
    board = {"S3OutputPath": plan.root_of(plan.tensorboard), "LocalPath": plan.container_tensorboard}
    return without_none(
        TrainingJobName=plan.name,
        RoleArn=cloud.role,
        AlgorithmSpecification=without_none(
            TrainingImage=plan.image,
            TrainingInputMode=cloud.input_mode,
            MetricDefinitions=cloud.metric_definitions or None,
            EnableSageMakerMetricsTimeSeries=cloud.enable_sagemaker_metrics,
            TrainingImageConfig=_image_config(cloud),
            **(entry if plan.source else {}),
        ),
        HyperParameters={names.LOG_LEVEL: "20", **hyperparameters, **names.encode(without_none(**ours))},
        Environment={**without_none(**variables), **plan.environment} or None,
        InputDataConfig=channels or None,
        OutputDataConfig=without_none(
            S3OutputPath=plan.root_of(plan.output),
            KmsKeyId=cloud.output_kms_key,
            CompressionType="NONE" if cloud.disable_output_compression else None,
        ),
        ResourceConfig=without_none(
            InstanceType=plan.instance_type,
            InstanceCount=plan.hosts,
            VolumeSizeInGB=cloud.volume_size,
            VolumeKmsKeyId=cloud.volume_kms_key,
            KeepAlivePeriodInSeconds=cloud.keep_alive_period_in_seconds,
            TrainingPlanArn=cloud.training_plan,
            InstancePlacementConfig=cloud.instance_placement_config,
        ),
        StoppingCondition=without_none(
            MaxRuntimeInSeconds=math.ceil(plan.max_run), MaxWaitTimeInSeconds=cloud.max_wait
        ),
        Tags=cloud.tag_list() or None,
        ExperimentConfig=cloud.experiment_config,
        VpcConfig=vpc if cloud.subnets else None,
        EnableInterContainerTrafficEncryption=cloud.encrypt_inter_container_traffic or None,
        EnableManagedSpotTraining=cloud.use_spot_instances or None,
        TensorBoardOutputConfig=board if plan.tensorboard else None,
        CheckpointConfig=without_none(**checkpoints) if plan.checkpoints else None,
        **wrapped,
    )


def _channel(name: str, path: str | None, settings: Mapping[str, Any]) -> dict[str, Any]:
    """A channel with no `path` is a file system, which its `settings` describe."""
    if path is None:
        return {"ChannelName": name, **settings}
    usual = {"S3DataType": "S3Prefix", "S3DataDistributionType": "FullyReplicated"}
    source = {**settings.get("DataSource", {}).get("S3DataSource", usual), "S3Uri": path}
    return {"ChannelName": name, **settings, "DataSource": {"S3DataSource": source}}


def _image_config(cloud: CloudSettings) -> dict[str, Any] | None:
    provider = cloud.training_repository_credentials_provider_arn
    config = without_none(
        TrainingRepositoryAccessMode=cloud.training_repository_access_mode,
        TrainingRepositoryAuthConfig=provider and {"TrainingRepositoryCredentialsProviderArn": provider},
    )
    return config or None
