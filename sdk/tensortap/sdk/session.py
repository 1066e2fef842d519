"""`Session` and `get_execution_role`, as SageMaker's example notebooks use them."""

from __future__ import annotations

import json
import os
import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensortap.containers.messages import say
from tensortap.core.errors import ConfigError, TensortapError
from tensortap.sdk.debugger.official_objects import is_official
from tensortap.sdk.job import TrainingJob, find_known_job
from tensortap.sdk.plan import Location, existing

if TYPE_CHECKING:
    from tensortap.sdk.backends.sagemaker.aws import Aws

#: SageMaker's notebooks describe themselves in this file.
_NOTEBOOK_METADATA = Path("/opt/ml/metadata/resource-metadata.json")


class Session:
    """AWS settings for estimators. Making one calls no service, so a job on this machine needs no AWS account."""

    def __init__(
        self, boto_session: Any = None, *, default_bucket: str | None = None, default_bucket_prefix: str | None = None
    ) -> None:
        self._boto_session = boto_session
        self._default_bucket = default_bucket
        self._default_bucket_prefix = default_bucket_prefix
        self.sagemaker_client = _SageMakerClient(self)

    @property
    def boto_session(self) -> Any:
        """The boto3 session that was given, or else one with the user's defaults as they are now."""
        from tensortap.core.stores.s3 import default_session

        return self._boto_session or default_session()

    @property
    def has_default_settings(self) -> bool:
        return self._boto_session is None

    @property
    def boto_region_name(self) -> str | None:
        return str(self.boto_session.region_name or "") or None

    @cached_property
    def sagemaker_config(self) -> dict[str, Any]:
        """The defaults in the config files of the `sagemaker` package, if that is installed."""
        from tensortap.sdk.backends.sagemaker.defaults import load_config

        return load_config()

    @property
    def default_bucket_prefix(self) -> str | None:
        return self._default_bucket_prefix or self._configured("DefaultS3ObjectKeyPrefix")

    def default_bucket(self) -> str:
        """The name of the bucket for results. With none given or configured, it is made if need be."""
        self._default_bucket = self._default_bucket or self._configured("DefaultS3Bucket") or self._aws().own_bucket()
        return self._default_bucket

    def upload_data(self, path: Location, bucket: str | None = None, key_prefix: str = "data") -> str:
        """Uploads a folder or a file, and returns its s3:// path."""
        from tensortap.sdk.backends.sagemaker.uploads import data_files

        local = existing(path, "The path to upload")
        parts = [bucket] if bucket else [self.default_bucket(), self.default_bucket_prefix]
        folder = "s3://" + "/".join(part.strip("/") for part in (*parts, key_prefix) if part)
        self._aws().upload({f"{folder}/{key}": file for key, file in data_files(local).items()}, None)
        return folder if os.path.isdir(local) else f"{folder}/{os.path.basename(local)}"

    def describe_training_job(self, job_name: str) -> dict[str, Any]:
        return self._job(job_name).describe()

    def stop_training_job(self, job_name: str) -> None:
        self._job(job_name).stop()

    def _job(self, name: str) -> TrainingJob:
        from tensortap.sdk.backends import find_job

        return find_known_job(name) or find_job(name, self)

    def _configured(self, name: str) -> str | None:
        modules = self.sagemaker_config.get("SageMaker", {}).get("PythonSDK", {}).get("Modules", {})
        return str(modules.get("Session", {}).get(name, "")) or None

    def _aws(self, attempts: int = 5) -> Aws:
        from tensortap.sdk.backends.sagemaker.aws import Aws

        return Aws(self, attempts)


class _SageMakerClient:
    """boto3's client, except that it knows of jobs on this machine, and of the rules that tensortap evaluates."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def describe_training_job(self, *, TrainingJobName: str) -> dict[str, Any]:
        return self._session.describe_training_job(TrainingJobName)

    def stop_training_job(self, *, TrainingJobName: str) -> None:
        self._session.stop_training_job(TrainingJobName)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._session._aws().client("sagemaker"), name)


def checked_session(given: Any) -> Any:
    """The argument `sagemaker_session` as a `Session`, ours or the `sagemaker` package's."""
    if is_official(given, "PipelineSession"):
        raise ConfigError(
            "sagemaker_session is a PipelineSession, but tensortap's estimators start their job at once and cannot "
            "be a pipeline's step. Give a Session."
        )
    if isinstance(given, Session) or hasattr(given, "boto_session"):
        return given
    if given is not None and not hasattr(given, "get_credentials"):
        raise ConfigError(f"sagemaker_session is a {type(given).__name__}. Give a Session or a boto3.Session.")
    return Session(given)


def get_execution_role(sagemaker_session: Any = None) -> str | None:
    """The ARN of the IAM role that this process runs as. None if it has none: only a job on SageMaker needs a role."""
    from tensortap.sdk.backends.sagemaker.aws import Aws

    with suppress(OSError, ValueError, KeyError):
        return str(json.loads(_NOTEBOOK_METADATA.read_bytes())["ExecutionRoleArn"])
    session = checked_session(sagemaker_session)
    try:
        aws = Aws(session, attempts=2)
        identity = aws.call("sts", "get_caller_identity")["Arn"]
    except TensortapError as error:
        say(f"There is no execution role, which only a job on SageMaker needs. {error}")
        return None
    if not (role := re.fullmatch(r"arn:([\w-]+):sts::(\d+):assumed-role/([^/]+)/.*", identity)):
        say(f"There is no execution role, as {identity} is not a role. For a job on SageMaker, name one in role=.")
        return None
    partition, account, name = role.groups()
    with suppress(TensortapError):  # only IAM knows the role's path, and the role may not ask
        return aws.role_arn(name)
    path = "service-role/" if name.startswith("AmazonSageMaker-ExecutionRole") else ""  # as the console makes them
    return f"arn:{partition}:iam::{account}:role/{path}{name}"
