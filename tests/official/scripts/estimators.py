"""Gives our estimators the sessions and inputs of the installed `sagemaker` package, and notes what that would do."""

import inspect
import json
import os
import sys
from pathlib import Path

import boto3
from launching import BUCKET, ROLE, SOURCE, error_of, note

import tensortap.sdk as ours

IS_V2 = sys.argv[1] == "v2"
if IS_V2:
    from sagemaker import Session, image_uris, inputs
    from sagemaker.local import LocalSession
    from sagemaker.workflow.pipeline_context import PipelineSession
else:
    from sagemaker.core import image_uris, inputs
    from sagemaker.core.helper.session_helper import Session
    from sagemaker.core.local import LocalSession
    from sagemaker.core.workflow.pipeline_context import PipelineSession

USUAL = {"entry_point": "train.py", "source_dir": SOURCE, "instance_count": 1, "instance_type": "ml.m5.large"}
VERSIONS = {"framework_version": "2.6", "py_version": "py312"}


def estimator(kind=ours.PyTorch, **arguments):
    return kind(**{**USUAL, "role": ROLE, "output_path": BUCKET, **arguments})


images = []
for kind, version, python, instance_type, region in [
    (ours.PyTorch, "2.6", "py312", "ml.p4d.24xlarge", "us-east-1"),
    (ours.PyTorch, "2.5.1", "py311", "ml.c5.xlarge", "cn-north-1"),
    (ours.PyTorch, "2.3", None, "ml.g5.xlarge", "af-south-1"),
    (ours.TensorFlow, "2.19", "py312", "ml.g4dn.xlarge", "eu-west-1"),
]:
    session = boto3.Session(region_name=region)
    settings = {"framework_version": version, "py_version": python, "instance_type": instance_type}
    expected = image_uris.retrieve(
        kind.__name__.lower(), region, version, python, instance_type, image_scope="training"
    )
    images.append([estimator(kind, sagemaker_session=session, **settings).training_image_uri(), expected])
note("images", images)
note("no version", estimator(instance_type="ml.p4d.24xlarge").training_image_uri())
note("old version", error_of(estimator(framework_version="1.13", py_version="py39").fit))
note("other Python", error_of(estimator(framework_version="2.6", py_version="py311").fit))
note("MXNet", error_of(estimator(ours.MXNet, framework_version="1.9", py_version="py38").fit))

note("pipeline", error_of(lambda: estimator(sagemaker_session=PipelineSession(), **VERSIONS).fit()))
note("local session", error_of(lambda: estimator(sagemaker_session=LocalSession(), **VERSIONS).fit()))

DEFAULTS = {
    "RoleArn": ROLE,
    "VpcConfig": {"Subnets": ["subnet-1"], "SecurityGroupIds": ["sg-1"]},
    "ResourceConfig": {"VolumeKmsKeyId": "alias/volume"},
    "EnableInterContainerTrafficEncryption": True,
    "Environment": {"TEAM": "vision"},
    "Tags": [{"Key": "team", "Value": "vision"}, {"Key": "stage", "Value": "default"}],
}


def config_with(**defaults):
    modules = {"TelemetryOptOut": True, "Session": {"DefaultS3Bucket": "offline", "DefaultS3ObjectKeyPrefix": "team"}}
    return {"SchemaVersion": "1.0", "SageMaker": {"TrainingJob": defaults, "PythonSDK": {"Modules": modules}}}


isolated = Session(sagemaker_config=config_with(EnableNetworkIsolation=True))
note("isolation", error_of(lambda: estimator(sagemaker_session=isolated, **VERSIONS).fit()))

session = Session(sagemaker_config=config_with(**DEFAULTS))
EVERYTHING = {
    **USUAL,
    **VERSIONS,
    "hyperparameters": {"lr": 0.1},
    "tags": [{"Key": "stage", "Value": "test"}],
    "train_max_run": 600,
    "container_log_level": 10,
    "max_retry_attempts": 2,
    "model_uri": f"{BUCKET}/model.tar.gz",
    "metric_definitions": [{"Name": "loss", "Regex": "loss=(.+)"}],
    "keep_alive_period_in_seconds": 60,
    "disable_output_compression": True,
    "enable_infra_check": True,
    "enable_remote_debug": True,
    "enable_sagemaker_metrics": False,
    "enable_session_tag_chaining": True,
    "training_plan": "arn:aws:sagemaker:us-east-1:123456789012:training-plan/mine",
    "training_repository_access_mode": "Vpc",
    "training_repository_credentials_provider_arn": "arn:aws:lambda:us-east-1:123456789012:function:login",
    "instance_placement_config": {"EnableMultipleJobs": True},
    "git_config": None,
}
EXPERIMENT = {"ExperimentName": "mine"}


def channels(training_input):
    return {
        "train": training_input(f"{BUCKET}/train/", "ShardedByS3Key", "Gzip", "text/csv", input_mode="Pipe"),
        "shuffled": training_input(
            f"{BUCKET}/list", s3_data_type="ManifestFile", shuffle_config=inputs.ShuffleConfig(7)
        ),
        "disk": inputs.FileSystemInput("fs-0123456789", "EFS", "/data"),
    }


def fit(kind, training_input, name, **arguments):
    kind(**EVERYTHING, **arguments).fit(channels(training_input), False, job_name=name, experiment_config=EXPERIMENT)


fit(ours.PyTorch, inputs.TrainingInput, "its-session", sagemaker_session=session)
Path("config.yaml").write_text(json.dumps(config_with(**DEFAULTS)))
os.environ["SAGEMAKER_USER_CONFIG_OVERRIDE"] = "config.yaml"
fit(ours.PyTorch, ours.TrainingInput, "its-file")

if IS_V2:
    from sagemaker.estimator import Estimator, EstimatorBase, Framework
    from sagemaker.pytorch import PyTorch
    from sagemaker.tensorflow import TensorFlow

    session.settings._encrypt_repacked_artifacts = False  # this S3 server has no KMS
    fit(PyTorch, inputs.TrainingInput, "theirs", sagemaker_session=session, debugger_hook_config=False)
    errors = {}
    for base in (EstimatorBase, Estimator, Framework, PyTorch, TensorFlow):
        for name, parameter in inspect.signature(base).parameters.items():
            if parameter.default is not parameter.empty and name != "entry_point":
                kind = ours.TensorFlow if base is TensorFlow else ours.PyTorch
                errors[name] = error_of(lambda: kind("train.py", **{name: parameter.default}))  # noqa: B023
    note("defaults", errors)
else:
    from sagemaker.train.container_drivers.common import utils

    note("EFA", {"FI_PROVIDER": utils.SM_EFA_NCCL_INSTANCES, "FI_EFA_USE_DEVICE_RDMA": utils.SM_EFA_RDMA_INSTANCES})
