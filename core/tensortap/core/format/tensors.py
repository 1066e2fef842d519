"""Full tensors: safetensors files, and the fields by which a segment points into them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tensortap.core.errors import FormatError
from tensortap.core.format import VERSION, container, limits
from tensortap.core.stores import FolderStore, Store
from tensortap.core.stores.direct import BLOCK, LEAST_BYTES, Staging
from tensortap.core.stores.folder import write_all

#: `rows` and `sparse_dims` are 0 for a dense tensor.
LOCATION_FIELDS = ("file", "offset", "size", "checksum", "rows", "sparse_dims")
_CHECKSUM_MODULUS = (1 << 53) - 111  # the largest prime that a float64 field holds exactly
#: The dtype of strings. They are stored as UTF-8, with a zero byte after each.
TEXT = "string"

#: A dtype's safetensors code, and the NumPy type of its stored bytes. Complex numbers are stored as pairs of reals.
_STORED: Mapping[str, tuple[str, str]] = {
    "bool": ("BOOL", "?"),
    TEXT: ("U8", "u1"),
    "bfloat16": ("BF16", "<u2"),
    "complex64": ("F32", "<c8"),
    "complex128": ("F64", "<c16"),
    **{f"float{8 * size}": (f"F{8 * size}", f"<f{size}") for size in (2, 4, 8)},
    **{f"int{8 * size}": (f"I{8 * size}", f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"uint{8 * size}": (f"U{8 * size}", f"<u{size}") for size in (1, 2, 4, 8)},
}


def stored_dtype(dtype: str) -> str:
    """Types that NumPy and safetensors do not share, such as 8-bit floats, are widened to float32."""
    return dtype if dtype in _STORED else "float32"


def readable_dtype(dtype: str) -> str:
    return "float32" if dtype == "bfloat16" else stored_dtype(dtype)


@dataclass(frozen=True, slots=True)
class HostTensor:
    """A C-contiguous copy that nobody else writes to. bfloat16 comes as 16-bit integers with the same bits.

    A sparse tensor has int64 `indices` of shape (sparse dimensions, rows), with no repeats, and one row of `data` each.
    `word_sum` is the checksum, if the maker of the copy has worked it out.
    """

    dtype: str
    data: NDArray[Any]
    indices: NDArray[np.int64] | None = None
    word_sum: int | None = None

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + (0 if self.indices is None else self.indices.nbytes)

    def readable(self) -> NDArray[Any]:
        """The data as numbers that NumPy can compute with."""
        return _from_bfloat16(self.data) if self.dtype == "bfloat16" else self.data


def text_tensor(strings: NDArray[np.str_]) -> HostTensor:
    joined = "".join(text.replace("\0", "") + "\0" for text in strings.ravel().tolist())
    return HostTensor(TEXT, np.frombuffer(joined.encode(errors="replace"), np.uint8))


def _from_text(data: bytes) -> NDArray[np.str_]:
    strings = data.decode().split("\0")[:-1]
    if len(strings) * max(map(len, strings), default=0) > limits.JSON_BYTES:
        raise ValueError("it has strings that are too long for one array")
    return np.array(strings, np.str_)


def _from_bfloat16(bits: NDArray[Any]) -> NDArray[np.float32]:
    return np.asarray(bits.view(np.uint16).astype(np.uint32) << np.uint32(16)).view(np.float32)


def write_tensors(
    store: FolderStore, key: str, file: int, tensors: Mapping[str, HostTensor], staging: Staging | None = None
) -> list[tuple[int, ...]]:
    """Writes one file, and returns the location fields of each tensor in the order given."""
    # Whole blocks first, and then the widest types, keep each tensor aligned.
    names = sorted(tensors, key=lambda name: (tensors[name].nbytes % BLOCK > 0, -tensors[name].data.itemsize))
    arrays = {name: _arrays(name, tensors[name]) for name in names}
    head = _header(tuple((*entry, a.shape, a.nbytes) for name in names for entry, a in arrays[name].items()))
    locations = {}

    def pieces() -> Iterator[NDArray[np.uint8]]:
        yield np.frombuffer(head, np.uint8)
        offset = len(head)
        for name in names:
            parts = [array.reshape(-1).view(np.uint8) for array in arrays[name].values()]
            tensor = tensors[name]
            sums = [container.checksum(part.data) for part in parts] if tensor.word_sum is None else [tensor.word_sum]
            total = container.add_checksums(sums) % _CHECKSUM_MODULUS
            yield from parts
            size = tensor.nbytes
            indices = tensor.indices
            locations[name] = (file, offset, size, total, *((0, 0) if indices is None else indices.shape[::-1]))
            offset += size

    with store.create(key) as output:
        if staging is None:
            for piece in pieces():
                write_all(output, piece.data)
        else:
            staging.write(output, pieces(), sum(tensor.nbytes for tensor in tensors.values()))
    return [locations[name] for name in tensors]


def _arrays(name: str, tensor: HostTensor) -> dict[tuple[str, str], NDArray[Any]]:
    data = tensor.data
    if data.dtype.kind == "c":
        data = data.reshape(-1).view(data.real.dtype).reshape(*data.shape, 2)
    code = _STORED[stored_dtype(tensor.dtype)][0]
    if tensor.indices is None:
        return {(name, code): data}
    return {(f"{name}:indices", "I64"): tensor.indices, (f"{name}:values", code): data}


@lru_cache(maxsize=8)
def _header(entries: tuple[tuple[str, str, tuple[int, ...], int], ...]) -> bytes:
    is_large = sum(size for *_, size in entries) >= LEAST_BYTES
    return container.header(entries, {"tensortap_format": str(VERSION)}, BLOCK if is_large else 8)


def whole_array(shape: Sequence[int], dtype: DTypeLike, place: str) -> NDArray[Any]:
    """Zeros, to be filled from a sparse tensor or from shards."""
    if math.prod(shape) <= limits.ASSEMBLED_ELEMENTS:
        with suppress(MemoryError):
            return np.zeros(shape, dtype)
    raise FormatError(
        f"{place} holds parts of a tensor of shape {tuple(shape)}, which is more than fits in memory or than the limit "
        f"of {limits.ASSEMBLED_ELEMENTS} elements. Read its statistics, or open its files with safetensors."
    )


def read_tensor(store: Store, key: str, dtype: str, shape: Sequence[int], location: Mapping[str, int]) -> NDArray[Any]:
    """Reads a tensor with one ranged read, checks it and makes it dense."""
    place = f"{store.location}/{key}"
    size = location["size"]
    data = store.read(key, location["offset"], location["offset"] + size)
    if len(data) != size:
        raise FormatError(f"{place} is cut short: {len(data)} of a tensor's {size} bytes are there. Restore the file.")
    if container.checksum(data) % _CHECKSUM_MODULUS != location["checksum"]:
        raise FormatError(f"{place} is damaged: a tensor fails its checksum. Restore the file from a copy.")
    rows = location["rows"]
    sparse_dims = location["sparse_dims"]
    try:
        if dtype == TEXT:
            return _from_text(bytes(data)).reshape(shape)
        values = np.frombuffer(data, _STORED[stored_dtype(dtype)][1], offset=8 * rows * sparse_dims)
        values = _from_bfloat16(values) if dtype == "bfloat16" else values.copy()
        if not sparse_dims:
            return values.reshape(shape)
        dense = whole_array(shape, values.dtype, place)
        indices = np.frombuffer(data, "<i8", rows * sparse_dims).reshape(sparse_dims, rows)
        dense[tuple(indices)] = values.reshape(rows, *shape[sparse_dims:])
    except (ValueError, IndexError) as error:
        raise FormatError(f"{place} holds a tensor that cannot be read: {error}.") from None
    return dense
