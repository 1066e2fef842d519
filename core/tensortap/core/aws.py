"""What the environment says about where on AWS this process runs."""

from __future__ import annotations

import os

#: SageMaker packs this folder into the job's output.tar.gz. The rest of the instance's disk is lost.
JOB_OUTPUT_FOLDER = "/opt/ml/output/data"


def job_region() -> str | None:
    """The region of the SageMaker job that this process is part of. None anywhere else."""
    parts = os.environ.get("TRAINING_JOB_ARN", "").split(":")
    return parts[3] if len(parts) >= 6 else None


def is_on_sagemaker() -> bool:
    return job_region() is not None


def region_from_environment() -> str | None:
    """boto3 itself reads only the first of these, and AWS's own services set only the others."""
    return os.environ.get("AWS_DEFAULT_REGION") or os.environ.get("AWS_REGION") or job_region() or None
