"""Tells a worker's own failure from what it suffers when another worker has failed."""

from __future__ import annotations

import re

_LOST_PEER = re.compile(
    r"gloo.*(Connection (closed|reset)|Broken pipe|Read error|Socket closed)|Connection closed by peer"
    r"|DistNetworkError|ncclRemoteError|remote process exited|Failed to recv, got 0 bytes",
    re.IGNORECASE,
)


def is_lost_peer(text: str) -> bool:
    """Whether an error is what a worker gets when another has gone."""
    return bool(_LOST_PEER.search(text))
