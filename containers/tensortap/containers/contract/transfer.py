"""Moves a job's data, code and results."""

from __future__ import annotations

import tarfile
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

from tensortap.containers.contract.archives import extract
from tensortap.containers.messages import say
from tensortap.core import launched
from tensortap.core.errors import ConfigError
from tensortap.core.stores import FolderStore, is_s3, open_store, split_s3
from tensortap.core.stores.folder import write_all

_PART_BYTES = 16 << 20


def download(uri: str, folder: Path) -> list[Path]:
    """Copies what is below an s3:// folder, or else the objects whose keys start with the path, as SageMaker does."""
    store = open_store(uri)
    objects = store.list("")
    bucket, key = split_s3(uri)
    if not objects and key and not uri.endswith("/"):
        from tensortap.core.stores.s3 import S3Store  # `open_store` has found boto3

        parent, _, start = key.rpartition("/")
        store = S3Store(bucket, parent, session=launched.session_for(uri))
        objects = store.list_starting(start)
    if not objects:
        raise ConfigError(f"There is nothing at {uri}. Check the path.")
    say(f"Downloading {len(objects)} file(s), {sum(objects.values()) / 1e6:.1f} MB, from {uri}")
    target = FolderStore(str(folder))

    def copy(name: str) -> Path:
        with target.create(name) as file:
            for start in range(0, objects[name], _PART_BYTES):
                write_all(file, store.read(name, start, start + _PART_BYTES))
        return folder / name

    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(copy, objects))


def pack(file: BinaryIO, members: Iterable[Path]) -> None:
    # Weights hardly compress, so the fastest level is the right one.
    with tarfile.open(fileobj=file, mode="w:gz", compresslevel=1) as archive:
        for path in members:
            archive.add(path, path.name)


def unpack(source: str, folder: Path) -> None:
    """Unpacks a tar file, local or on S3."""
    with tempfile.TemporaryDirectory(prefix="tensortap-") as scratch:
        path = download(source, Path(scratch))[0] if is_s3(source) else Path(source)
        extract(path, folder, source)
