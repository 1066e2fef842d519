"""The safetensors layout and our checksum.

Written out here because a training process may import nothing but NumPy and its framework. The tests open our files
with the safetensors library.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tensortap.core.format import limits

_WORD = (1 << 64) - 1


def header(
    entries: Iterable[tuple[str, str, Sequence[int], int]], metadata: Mapping[str, str], alignment: int = 8
) -> bytes:
    """All that precedes the data of these (name, dtype code, shape, byte count) entries, padded with spaces."""
    table: dict[str, Any] = {"__metadata__": metadata}
    offset = 0
    for name, code, shape, size in entries:
        table[name] = {"dtype": code, "shape": shape, "data_offsets": (offset, offset + size)}
        offset += size
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % alignment)
    return struct.pack("<Q", len(text)) + text


def parse_header(head: bytes) -> tuple[Any, int]:
    """The table at the start of a file, and the offset at which its data begins."""
    start = 8 + int.from_bytes(head[:8], "little")
    return limits.parse_json(head[8:start]), start


def checksum(data: bytes | memoryview) -> int:
    """The sum of the little-endian 64-bit words, modulo 2**64.

    It catches any flipped bit at the speed of memory, several times faster than a CRC, and the checksums of two runs
    of whole words add up to that of both, so merging needs no second pass. It does not notice reordered words.
    """
    whole = len(data) // 8
    total = int(np.add.reduce(np.frombuffer(data, "<u8", whole)))
    return (total + int.from_bytes(data[whole * 8 :], "little")) & _WORD


def add_checksums(checksums: Iterable[int]) -> int:
    return sum(checksums) & _WORD
