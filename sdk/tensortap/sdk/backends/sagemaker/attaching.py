"""Reads a job's plan back from SageMaker."""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import Any

from tensortap.containers.contract import hyperparameters as names
from tensortap.containers.contract.layout import DEBUG_HOOK, FILES_CHANNEL
from tensortap.containers.launchers import TOOLKIT, TOOLKIT_DISTRIBUTIONS, asked_distribution
from tensortap.containers.messages import say
from tensortap.containers.supervisor.rules.webhook_variables import is_webhook_variable, with_webhooks
from tensortap.core import environment
from tensortap.core.errors import ConfigError
from tensortap.sdk.backends.cloud import CloudSettings
from tensortap.sdk.backends.sagemaker.aws import Aws, AwsError
from tensortap.sdk.backends.sagemaker.request import KIT_COMMAND, WRAPPED_SETTINGS
from tensortap.sdk.plan import TENSORBOARD_IN_CONTAINER, JobPlan, locate

_DEFAULT_MAX_RUN = 24 * 60 * 60


def read_plan(aws: Aws, job_name: str) -> JobPlan:
    """The job may also be one that another launcher started."""
    if (job := aws.describe_job(job_name)) is None:
        raise ConfigError(f"SageMaker has no job {job_name!r} in {aws.region}. Check the name and the region.")
    channels, channel_settings = _channels(job)
    resources = job.get("ResourceConfig", {})
    variables = job.get("Environment", {})
    debug, trial = _recording(aws, job, channels.pop(FILES_CHANNEL, None))
    channel_settings.pop(FILES_CHANNEL, None)
    ours = {environment.KMS_KEY, environment.CONFIG, *([] if trial else [environment.DISABLE])}
    given = job.get("HyperParameters", {})
    max_run = job.get("StoppingCondition", {}).get("MaxRuntimeInSeconds", _DEFAULT_MAX_RUN)
    board = job.get("TensorBoardOutputConfig", {})
    return JobPlan(
        name=job_name,
        instance_type=resources.get("InstanceType", "ml.unknown"),
        hosts=resources.get("InstanceCount") or 1,
        framework=None,
        image=job.get("AlgorithmSpecification", {}).get("TrainingImage"),
        source=names.Hyperparameters(given).text(names.SUBMIT_DIRECTORY) or None,
        dependencies=[],
        hyperparameters={**given, **names.encode({names.MAX_RUN: max_run})},
        environment={
            name: value for name, value in variables.items() if name not in ours and not is_webhook_variable(name)
        },
        channels=channels,
        channel_settings=channel_settings,
        output=_output(job),
        trial=trial,
        debug=debug,
        container_trial=debug and debug.get("LocalPath"),
        checkpoints=job.get("CheckpointConfig", {}).get("S3Uri"),
        container_checkpoints=job.get("CheckpointConfig", {}).get("LocalPath"),
        tensorboard=f"{locate(board['S3OutputPath'])}/{job_name}/tensorboard-output" if board else None,
        container_tensorboard=board.get("LocalPath", TENSORBOARD_IN_CONTAINER),
        cloud=asdict(_settings(job, _tags(aws, job))),
        not_kept=_not_kept(job),
    )


def _channels(job: dict[str, Any]) -> tuple[dict[str, str], dict[str, dict[str, Any]]]:
    settings = {one["ChannelName"]: one for one in job.get("InputDataConfig", ())}
    sources = {name: one["DataSource"].get("S3DataSource") for name, one in settings.items()}
    return {name: source["S3Uri"] for name, source in sources.items() if source}, settings


def _output(job: dict[str, Any]) -> str:
    if path := job.get("OutputDataConfig", {}).get("S3OutputPath"):
        return f"{locate(path)}/{job['TrainingJobName']}/output"
    return str(job.get("ModelArtifacts", {}).get("S3ModelArtifacts", "")).rstrip("/").rpartition("/")[0]


def _tags(aws: Aws, job: dict[str, Any]) -> list[dict[str, str]]:
    """AWS adds tags of its own, which a request may not have."""
    try:
        tags = aws.call("sagemaker", "list_tags", ResourceArn=job["TrainingJobArn"], MaxResults=100).get("Tags", ())
    except AwsError as error:
        say(f"The job's tags cannot be read, so set them anew before another fit(). {error}")
        return []
    return [tag for tag in tags if not tag["Key"].startswith("aws:")]


def _not_kept(job: dict[str, Any]) -> list[str]:
    algorithm = job.get("AlgorithmSpecification", {})
    entry = [*algorithm.get("ContainerEntrypoint", ()), *algorithm.get("ContainerArguments", ())]
    given = names.Hyperparameters(job.get("HyperParameters", {}))
    distribution = asked_distribution(given, TOOLKIT_DISTRIBUTIONS)
    found = {
        "network isolation": job.get("EnableNetworkIsolation"),
        "an entry point of its own": entry not in ([], [*KIT_COMMAND, "train"], [*KIT_COMMAND, "train", TOOLKIT]),
        "no single instance type": not job.get("ResourceConfig", {}).get("InstanceType"),
        "an algorithm in the place of an image": not algorithm.get("TrainingImage"),
        "rules that SageMaker evaluates": job.get("DebugRuleConfigurations"),
        f"workers for {distribution}": distribution,
        **{member: job.get(member) for member in ("ServerlessJobConfig", "MlflowConfig", "ModelPackageConfig")},
    }
    return [setting for setting, is_there in found.items() if is_there]


def _recording(aws: Aws, job: dict[str, Any], own_files: str | None) -> tuple[Any, str | None]:
    """The config, and the trial's path."""
    if own_files and aws.store(own_files).list("").get(DEBUG_HOOK):
        document = json.loads(aws.store(own_files).read(DEBUG_HOOK))
        return with_webhooks(document, job.get("Environment", {})), document.get("S3OutputPath")
    if hook := job.get("DebugHookConfig"):
        return hook, f"{locate(hook['S3OutputPath'])}/{job['TrainingJobName']}/debug-output"
    return None, None


def _settings(job: dict[str, Any], tags: list[dict[str, str]]) -> CloudSettings:
    resources = job.get("ResourceConfig", {})
    algorithm = job.get("AlgorithmSpecification", {})
    output = job.get("OutputDataConfig", {})
    vpc = job.get("VpcConfig", {})
    image = algorithm.get("TrainingImageConfig", {})
    provider = image.get("TrainingRepositoryAuthConfig", {}).get("TrainingRepositoryCredentialsProviderArn")
    return CloudSettings(
        role=job.get("RoleArn"),
        tags=tags,
        volume_size=resources.get("VolumeSizeInGB", CloudSettings.volume_size),
        volume_kms_key=resources.get("VolumeKmsKeyId") or None,
        keep_alive_period_in_seconds=resources.get("KeepAlivePeriodInSeconds"),
        training_plan=resources.get("TrainingPlanArn"),
        instance_placement_config=resources.get("InstancePlacementConfig"),
        output_kms_key=output.get("KmsKeyId") or None,
        disable_output_compression=output.get("CompressionType") == "NONE",
        subnets=vpc.get("Subnets"),
        security_group_ids=vpc.get("SecurityGroupIds"),
        encrypt_inter_container_traffic=job.get("EnableInterContainerTrafficEncryption", False),
        use_spot_instances=job.get("EnableManagedSpotTraining", False),
        max_wait=job.get("StoppingCondition", {}).get("MaxWaitTimeInSeconds"),
        input_mode=algorithm.get("TrainingInputMode", CloudSettings.input_mode),
        metric_definitions=algorithm.get("MetricDefinitions"),
        enable_sagemaker_metrics=algorithm.get("EnableSageMakerMetricsTimeSeries") or None,
        training_repository_access_mode=image.get("TrainingRepositoryAccessMode"),
        training_repository_credentials_provider_arn=provider,
        experiment_config=job.get("ExperimentConfig") or None,
        **{name: job.get(outer, {}).get(inner) for name, (outer, inner) in WRAPPED_SETTINGS.items()},
    )
