"""Calls to AWS, with errors that say what to do."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from boto3.exceptions import Boto3Error
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

from tensortap.containers.messages import say
from tensortap.core.errors import ConfigError, TensortapError
from tensortap.core.stores import split_s3
from tensortap.core.stores.s3 import S3Store
from tensortap.sdk.debugger.official_objects import is_official

_ATTEMPTS = 5
#: A sweep that starts its jobs together is throttled for long. With botocore's back-off, this is about two minutes.
_CREATE_ATTEMPTS = 16
_DENIED = "Check the permissions against those in docs/sagemaker.md."
_ADVICE = {
    "AccessDenied": _DENIED,
    "AccessDeniedException": _DENIED,
    "ExpiredTokenException": "Log in to AWS again.",
    "NoSuchBucket": "Create the bucket, or check its name.",
    "NoSuchEntity": "Check the name, or give the ARN.",
    "ResourceInUse": "Choose another job_name.",
    "ResourceLimitExceeded": "Ask for more in the Service Quotas console, or choose another instance_type.",
    "ThrottlingException": "Try again later.",
}


class AwsError(TensortapError):
    """AWS refuses, or cannot be reached. `code` is AWS's own, and empty in the second case."""

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code


class Aws:
    """The AWS clients. `session` is a `Session`, ours or the `sagemaker` package's."""

    def __init__(self, session: Any, attempts: int = _ATTEMPTS) -> None:
        with _explained("Reading the AWS settings"):
            self._session: Any = session.boto_session
            if not self._session.region_name:
                raise ConfigError("No AWS region is set. Set AWS_DEFAULT_REGION, or give a sagemaker_session.")
            if self._session.get_credentials() is None:
                raise NoCredentialsError
        self.region: str = self._session.region_name
        self._attempts = attempts
        self._clients: dict[tuple[str, int], Any] = {}
        # The package's sessions may have been given a client, with an endpoint and credentials of its own.
        self._given_client = session.sagemaker_client if is_official(session, "Session") else None

    def client(self, service: str, attempts: int | None = None) -> Any:
        if service == "sagemaker" and self._given_client:
            return self._given_client
        attempts = attempts or self._attempts
        if (service, attempts) not in self._clients:
            config = Config(connect_timeout=10, retries={"mode": "standard", "total_max_attempts": attempts})
            self._clients[service, attempts] = self._session.client(service, config=config)
        return self._clients[service, attempts]

    def call(self, service: str, operation: str, **arguments: Any) -> Any:
        attempts = _CREATE_ATTEMPTS if operation == "create_training_job" else None
        with _explained(f"{service}:{operation.title().replace('_', '')}"):
            return getattr(self.client(service, attempts), operation)(**arguments)

    def describe_job(self, name: str) -> dict[str, Any] | None:
        try:
            description = self.call("sagemaker", "describe_training_job", TrainingJobName=name)
        except AwsError as error:
            if error.code in ("ValidationException", "ResourceNotFound"):
                return None
            raise
        return {key: value for key, value in description.items() if key != "ResponseMetadata"}

    def role_arn(self, role: str) -> str:
        if not role.startswith("arn:"):
            return str(self.call("iam", "get_role", RoleName=role)["Role"]["Arn"])
        if not re.fullmatch(r"arn:aws[a-z-]*:iam::\d{12}:role/.+", role):
            raise ConfigError(f"role is {role!r}. Give a role's name, or arn:aws:iam::ACCOUNT:role/NAME.")
        return role

    def own_bucket(self) -> str:
        """The bucket that SageMaker's SDK uses. Anyone could have taken its name, so its owner is checked."""
        account = self.call("sts", "get_caller_identity")["Account"]
        bucket = f"sagemaker-{self.region}-{account}"
        try:
            self.call("s3", "head_bucket", Bucket=bucket, ExpectedBucketOwner=account)
        except AwsError as error:
            if error.code not in ("404", "NoSuchBucket"):
                raise AwsError(f"Cannot use the default bucket {bucket}. Give an output_path. {error}") from None
            say(f"Creating the default bucket {bucket}.")
            where = {"CreateBucketConfiguration": {"LocationConstraint": self.region}}
            try:
                self.call("s3", "create_bucket", Bucket=bucket, **({} if self.region == "us-east-1" else where))
            except AwsError as refusal:
                if refusal.code not in ("OperationAborted", "BucketAlreadyOwnedByYou"):  # by a launch beside this one
                    raise
        return bucket

    def holds_objects(self, folder: str) -> bool:
        bucket, key = split_s3(folder)
        with _explained(f"Listing {folder}"):
            return bool(self.client("s3").list_objects_v2(Bucket=bucket, Prefix=f"{key}/", MaxKeys=1).get("Contents"))

    def store(self, path: str) -> S3Store:
        return S3Store(*split_s3(path), session=self._session)

    def upload(self, files: Mapping[str, Path], kms_key: str | None) -> None:
        """Uploads a local file to each s3:// path."""
        client = self.client("s3")
        encryption = {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": kms_key} if kms_key else None

        def upload(path: str) -> None:
            with _explained(f"Uploading {path}"), files[path].open("rb") as file:
                client.upload_fileobj(file, *split_s3(path), ExtraArgs=encryption)

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(upload, files))


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except ClientError as error:
        said = error.response.get("Error", {})
        code = said.get("Code", "")
        message = f"{what} failed with {code}: {said.get('Message', '').rstrip('.')}. {_ADVICE.get(code, '')}"
        raise AwsError(message.strip(), code) from None
    except NoCredentialsError:
        raise ConfigError(
            "A job on SageMaker needs AWS credentials, and there are none. Set them up as for the AWS CLI, or use "
            'instance_type="local" or "process".'
        ) from None
    except (BotoCoreError, Boto3Error) as error:
        raise AwsError(f"{what} failed: {error}. Check the network and the AWS settings.") from None
