"""A store under a prefix on S3. boto3 takes the credentials and `AWS_ENDPOINT_URL` from the environment."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

import boto3
from boto3.exceptions import Boto3Error
from boto3.s3.transfer import TransferConfig
from botocore.config import Config
from botocore.exceptions import (
    BotoCoreError,
    ClientError,
    IncompleteReadError,
    NoCredentialsError,
    ReadTimeoutError,
    ResponseStreamingError,
)

from tensortap.core import environment, launched
from tensortap.core.aws import region_from_environment
from tensortap.core.errors import ObjectMissing, StoreError

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_MULTIPART_FROM = 256 << 20
_ADVICE = {
    "NoSuchBucket": "Create the bucket, or check its name.",
    "AccessDenied": "Check that the credentials may list, get, put and delete objects there.",
    "ExpiredToken": "Renew the credentials.",
    "SlowDown": "S3 is throttling; try again later.",
}
_STALE_CREDENTIALS = ("ExpiredToken", "InvalidToken", "InvalidAccessKeyId", "TokenRefreshRequired")
_ATTEMPTS = 3
_PART_BYTES = 16 << 20
_PARTS_AT_ONCE = 8
_READ_SECONDS = 30
_AWS_ENDPOINT = re.compile(r"\w+://[^/]*\.(amazonaws\.com(\.cn)?|api\.aws)(:\d+)?(/.*)?")
_CHECKSUMS = "request_checksum_calculation"


class S3Store:
    """Pass `retries=False` inside a training process, and retry in the caller.

    botocore's back-off draws from the global `random` generator, which would change the script's random numbers.
    Objects are written under `kms_key`, or else under the key that the environment names.
    """

    def __init__(
        self,
        bucket: str,
        prefix: str,
        *,
        retries: bool = True,
        session: boto3.Session | None = None,
        kms_key: str | None = None,
    ) -> None:
        self._session = session
        kms_key = kms_key or os.environ.get(environment.KMS_KEY)
        self._encryption: dict[str, Any] = (
            {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": kms_key} if kms_key else {}
        )
        self._bucket = bucket
        self._prefix = f"{prefix}/" if prefix else ""
        self._retries = retries
        self.location = f"s3://{bucket}/{prefix}".rstrip("/")

    @cached_property
    def _client(self) -> S3Client:
        config = Config(
            connect_timeout=5,
            read_timeout=_READ_SECONDS,
            max_pool_connections=32,
            retries={"mode": "standard", "total_max_attempts": _ATTEMPTS if self._retries else 1},
        )
        session = self._session or launched.session_for(self.location) or default_session()
        client = session.client("s3", config=config)
        if _sends_unwanted_checksums(client):
            return session.client("s3", config=config.merge(Config(request_checksum_calculation="when_required")))
        return client

    @contextmanager
    def _explained(self, verb: str, key: str) -> Iterator[None]:
        place = f"{self.location}/{key}"
        try:
            yield
        except ClientError as error:
            code = error.response.get("Error", {}).get("Code", "")
            if code == "NoSuchKey":
                raise ObjectMissing(f"{place} does not exist.") from None
            if code in _STALE_CREDENTIALS:  # boto3 refreshes those of a role, but reads a credentials file only once
                vars(self).pop("_client", None)
            advice = _ADVICE.get(code, "Check the bucket, its region and the credentials.")
            raise StoreError(f"Cannot {verb} {place}: {code}. {advice}") from error
        except NoCredentialsError as error:
            raise StoreError(f"Cannot {verb} {place}: no AWS credentials. Set them up as for the AWS CLI.") from error
        except (BotoCoreError, Boto3Error, ValueError) as error:
            raise StoreError(f"Cannot {verb} {place}: {error}. Check the network and AWS_ENDPOINT_URL.") from error

    def put(self, key: str, data: bytes) -> None:
        with self._explained("write", key):
            self._client.put_object(Bucket=self._bucket, Key=self._prefix + key, Body=data, **self._encryption)

    def put_file(self, key: str, path: str) -> None:
        try:
            file = open(path, "rb")  # noqa: SIM115
        except FileNotFoundError:
            raise ObjectMissing(f"{path} does not exist.") from None
        with file, self._explained("write", key):
            if os.fstat(file.fileno()).st_size < _MULTIPART_FROM:
                self._client.put_object(Bucket=self._bucket, Key=self._prefix + key, Body=file, **self._encryption)
            else:
                # No thread can be started while the interpreter exits, which is when the last upload happens.
                parts = TransferConfig(multipart_chunksize=_PART_BYTES, use_threads=False)
                self._client.upload_fileobj(file, self._bucket, self._prefix + key, self._encryption, Config=parts)

    def read(self, key: str, start: int = 0, stop: int | None = None) -> bytes:
        with self._explained("read", key):
            if stop is None or stop - start <= 2 * _PART_BYTES or not self._retries:
                return self._read_range(key, start, stop)
            return b"".join(self._read_in_parts(key, range(start, stop, _PART_BYTES)))

    def _read_in_parts(self, key: str, starts: range) -> Iterator[bytes]:
        """Reads a range over several connections, which is much faster. The object may end before the range."""
        with ThreadPoolExecutor(_PARTS_AT_ONCE) as pool:
            for first in range(0, len(starts), _PARTS_AT_ONCE):
                some = starts[first : first + _PARTS_AT_ONCE]
                for part in pool.map(lambda at: self._read_range(key, at, min(at + _PART_BYTES, starts.stop)), some):
                    yield part
                    if len(part) < _PART_BYTES:
                        return

    def _read_range(self, key: str, start: int, stop: int | None) -> bytes:
        if stop is not None and stop <= start:
            return b""
        span = f"bytes={start}-{'' if stop is None else stop - 1}"
        for _ in range(_ATTEMPTS - 1):
            # botocore's own retries end with the headers.
            with suppress(IncompleteReadError, ReadTimeoutError, ResponseStreamingError):
                return self._get(key, span)
        return self._get(key, span)

    def _get(self, key: str, span: str) -> bytes:
        try:
            return self._client.get_object(Bucket=self._bucket, Key=self._prefix + key, Range=span)["Body"].read()
        except ClientError as error:
            if error.response.get("Error", {}).get("Code") == "InvalidRange":
                return b""
            raise

    def list(self, folder: str) -> dict[str, int]:
        return self.list_starting(f"{folder}/" if folder else "")

    def list_starting(self, start: str) -> dict[str, int]:
        """The size of each object whose key begins with `start`."""
        prefix = self._prefix + start
        with self._explained("list", start.removesuffix("/")):
            pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=prefix)
            objects = [(item["Key"], item["Size"]) for page in pages for item in page.get("Contents", ())]
        return {key.removeprefix(self._prefix): size for key, size in sorted(objects) if not key.endswith("/")}

    def folders(self) -> tuple[str, ...]:
        with self._explained("list", ""):
            paginator = self._client.get_paginator("list_objects_v2")
            pages = paginator.paginate(Bucket=self._bucket, Prefix=self._prefix, Delimiter="/")
            prefixes = [item["Prefix"] for page in pages for item in page.get("CommonPrefixes", ())]
        return tuple(sorted(prefix.removeprefix(self._prefix).rstrip("/") for prefix in prefixes))

    def below(self, folder: str) -> S3Store:
        """The store shares this one's connections."""
        inner = S3Store(self._bucket, self._prefix + folder, retries=self._retries, session=self._session)
        vars(inner)["_client"] = self._client
        return inner

    def delete(self, key: str) -> None:
        with self._explained("delete", key):
            self._client.delete_object(Bucket=self._bucket, Key=self._prefix + key)


def default_session() -> boto3.Session:
    """The user's AWS settings as they are now, with the region that AWS's own services set."""
    return boto3.session.Session(region_name=region_from_environment())


def _sends_unwanted_checksums(client: S3Client) -> bool:
    """From version 1.36, botocore adds a checksum to each upload, in a form that many servers but AWS's refuse."""
    is_asked_for = f"AWS_{_CHECKSUMS.upper()}" in os.environ
    is_sent = getattr(client.meta.config, _CHECKSUMS, None) == "when_supported"
    return is_sent and not is_asked_for and not _AWS_ENDPOINT.fullmatch(client.meta.endpoint_url)
