"""A store in a local folder."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from tensortap.core.errors import ObjectMissing, StoreError

_PARTIAL = ".partial"
_NONBLOCK = getattr(os, "O_NONBLOCK", 0)
_MOST_DEPTH = 100


class FolderStore:
    def __init__(self, folder: str) -> None:
        self.location = os.path.abspath(os.path.expanduser(folder))

    def path(self, key: str) -> str:
        if key.startswith("/") or ".." in key.split("/"):
            raise StoreError(f"The key {key!r} points outside {self.location}.")
        return os.path.join(self.location, key)

    @contextmanager
    def create(self, key: str) -> Iterator[BinaryIO]:
        """A file to write an object into. It appears under its key only if the block ends without an error."""
        path = self.path(key)
        partial = f"{path}.{os.getpid()}{_PARTIAL}"
        try:
            # Unbuffered, so that a process forked meanwhile has nothing of ours to flush.
            with self._open_new(partial) as file:
                yield file
            os.replace(partial, path)
        except BaseException as error:
            with suppress(OSError):
                os.unlink(partial)
            if isinstance(error, OSError) and not isinstance(error, StoreError):
                raise StoreError(f"Cannot write {path}: {error.strerror}. Check the folder and its disk.") from error
            raise

    @staticmethod
    def _open_new(path: str) -> BinaryIO:
        try:
            return open(path, "wb", buffering=0)
        except FileNotFoundError:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            return open(path, "wb", buffering=0)

    def put(self, key: str, data: bytes) -> None:
        with self.create(key) as file:
            write_all(file, data)

    def put_file(self, key: str, path: str) -> None:
        try:
            source = open(path, "rb")  # noqa: SIM115
        except FileNotFoundError:
            raise ObjectMissing(f"{path} does not exist.") from None
        with source, self.create(key) as file:
            while chunk := source.read(1 << 20):
                write_all(file, chunk)

    def read(self, key: str, start: int = 0, stop: int | None = None) -> bytes:
        path = self.path(key)
        try:
            # Opening a named pipe would otherwise wait for ever.
            with open(path, "rb", opener=lambda name, flags: os.open(name, flags | _NONBLOCK)) as file:
                status = os.fstat(file.fileno())
                size = status.st_size if stat.S_ISREG(status.st_mode) else 0
                if (count := (size if stop is None else min(stop, size)) - start) <= 0:
                    return b""
                file.seek(start)
                return file.read(count)
        except (FileNotFoundError, NotADirectoryError):
            raise ObjectMissing(f"{path} does not exist.") from None
        except OSError as error:
            raise StoreError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error

    def list(self, folder: str) -> dict[str, int]:
        if folder.count("/") >= _MOST_DEPTH:
            raise StoreError(f"{self.location} has folders nested deeper than {_MOST_DEPTH}. Remove them.")
        sizes = {}
        for entry in self._entries(folder):
            key = f"{folder}/{entry.name}" if folder else entry.name
            if entry.is_dir(follow_symlinks=False):
                sizes.update(self.list(key))
            elif not key.endswith(_PARTIAL):
                with suppress(FileNotFoundError):
                    sizes[key] = entry.stat().st_size
        return dict(sorted(sizes.items()))

    def folders(self) -> tuple[str, ...]:
        return tuple(sorted(entry.name for entry in self._entries("") if entry.is_dir()))

    def below(self, folder: str) -> FolderStore:
        return FolderStore(self.path(folder))

    def _entries(self, folder: str) -> tuple[os.DirEntry[str], ...]:
        try:
            with os.scandir(self.path(folder)) as entries:
                return tuple(entries)
        except (FileNotFoundError, NotADirectoryError):
            return ()
        except OSError as error:
            raise StoreError(f"Cannot list {self.path(folder)}: {error.strerror}. Check its permissions.") from error

    def delete(self, key: str) -> None:
        try:
            os.unlink(self.path(key))
        except FileNotFoundError:
            pass
        except OSError as error:
            raise StoreError(f"Cannot delete {self.path(key)}: {error.strerror}. Check its permissions.") from error


def write_all(file: BinaryIO, data: bytes | memoryview) -> None:
    """An unbuffered file may take only a part of what it is given."""
    rest = memoryview(data)
    while rest:
        rest = rest[file.write(rest) :]
