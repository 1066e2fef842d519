"""The contract of a store. tests/core/test_stores.py holds every store to it."""

from __future__ import annotations

from typing import Protocol


class Readable(Protocol):
    @property
    def location(self) -> str:
        """The absolute folder or s3:// path, with no slash at the end."""

    def read(self, key: str, start: int = 0, stop: int | None = None) -> bytes:
        """The bytes in [start, stop), fewer if the object ends first. Raises `ObjectMissing`."""


class Store(Readable, Protocol):
    """Immutable objects under keys with `/` between their parts. Failures raise `StoreError`."""

    def put(self, key: str, data: bytes) -> None:
        """Readers see the whole object or none of it."""

    def put_file(self, key: str, path: str) -> None:
        """Stores a local file of any size, as `put` does."""

    def list(self, folder: str) -> dict[str, int]:
        """The size of each object below a folder, by its whole key, sorted. `""` lists the whole store."""

    def folders(self) -> tuple[str, ...]:
        """The names of the folders at the top of the store, sorted."""

    def below(self, folder: str) -> Store:
        """The store of one of `folders()`."""

    def delete(self, key: str) -> None:
        """Deleting what is not there is no error."""
