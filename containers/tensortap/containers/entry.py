"""The entry point in a container. It imports none of the launcher's libraries."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from tensortap.containers import run, train
from tensortap.containers.messages import say
from tensortap.core.errors import TensortapError


def main(arguments: Sequence[str]) -> int:
    """Takes `train [COMMAND...]`, or `supervise FOLDER`. Returns the exit code."""
    try:
        return run.supervise_in_image(Path(arguments[1])) if arguments[0] == "supervise" else train.main(arguments[1:])
    except (TensortapError, OSError) as error:
        say(str(error))
        return 2
