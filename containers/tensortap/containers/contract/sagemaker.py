"""The extra steps that `train` takes when SageMaker itself has started it."""

from __future__ import annotations

import os

from tensortap.containers.messages import say
from tensortap.core.aws import job_region
from tensortap.core.stores.libraries import find_boto3

#: SageMaker kills the container 120 seconds after SIGTERM. The rest is for the upload.
GRACE_SECONDS = 100


def stop_this_job() -> None:
    """Calls StopTrainingJob. Without that call, SageMaker would list the job as Completed or Failed."""
    find_boto3()
    import boto3
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError

    name = os.environ.get("TRAINING_JOB_NAME") or os.environ["TRAINING_JOB_ARN"].rpartition("/")[2]
    config = Config(connect_timeout=5, read_timeout=10, retries={"mode": "standard", "total_max_attempts": 3})
    try:
        client = boto3.session.Session().client("sagemaker", job_region(), config=config)
        client.stop_training_job(TrainingJobName=name)
    except (BotoCoreError, ClientError) as error:
        if isinstance(error, ClientError) and error.response["Error"].get("Code") == "ValidationException":
            return  # the job is no longer in progress: another of its hosts has stopped it
        say(f"SageMaker will list this job as Completed, as it could not be told that it was stopped: {error}")
