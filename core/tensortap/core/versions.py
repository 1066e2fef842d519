"""The oldest version of each framework that tensortap records."""

from __future__ import annotations

import re

#: By the name of the framework's module.
LEAST_VERSIONS = {"torch": (2, 3), "tensorflow": (2, 15), "xgboost": (1, 7), "lightgbm": (4, 0)}


def why_unsupported(framework: str, version: str) -> str | None:
    """The reason why this version is not recorded, or None if it is. A version with no number in it is tried."""
    least = LEAST_VERSIONS.get(framework)
    found = re.match(r"(\d+)\.(\d+)", version)
    if least is None or found is None or (int(found[1]), int(found[2])) >= least:
        return None
    return f"{framework} {version} is too old to record. Upgrade to {framework} {least[0]}.{least[1]} or later."
