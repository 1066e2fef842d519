"""Helpers that several test folders share."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn, TypeVar

import pytest

REPOSITORY = Path(__file__).parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tensortap"
IN_CI = os.environ.get("CI") == "true"

T = TypeVar("T")


def missing(reason: str) -> NoReturn:
    """A contributor may lack an engine, a server or a framework. CI may not."""
    if IN_CI:
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def wait_for(condition: Callable[[], T], what: str, seconds: float = 90) -> T:
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Waited {seconds} seconds for {what}."
        time.sleep(0.05)
    return result
