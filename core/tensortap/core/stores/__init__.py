"""Places that hold a trial's objects: a folder, or a prefix on S3."""

from __future__ import annotations

import os
import re

from tensortap.core.errors import ConfigError
from tensortap.core.stores.base import Readable, Store
from tensortap.core.stores.folder import FolderStore
from tensortap.core.stores.libraries import find_boto3

__all__ = ["FolderStore", "Readable", "Store", "is_s3", "open_store", "split_s3"]


def is_s3(path: str) -> bool:
    return path.startswith("s3://")


def split_s3(path: str) -> tuple[str, str]:
    """The bucket and the key of an s3:// path, the key without slashes at either end."""
    match = re.fullmatch(r"s3://([A-Za-z0-9._-]{1,255})(?:/(.*))?", path)
    if not match:
        raise ConfigError(f"{path!r} is not an S3 path. Write it as s3://bucket/prefix.")
    return match[1], (match[2] or "").strip("/")


def open_store(path: str | os.PathLike[str], *, retries: bool = True, kms_key: str | None = None) -> Store:
    """Opening touches nothing. See `S3Store` for the options."""
    text = os.fspath(path)
    if is_s3(text):
        find_boto3()
        from tensortap.core.stores.s3 import S3Store  # boto3 is loaded only by processes that use S3

        return S3Store(*split_s3(text), retries=retries, kms_key=kms_key)
    if re.match(r"(?!file:)\w+://", text):
        raise ConfigError(f"{text!r} is neither a folder nor an s3:// path. Use one of those.")
    return FolderStore(text.removeprefix("file://"))
