from __future__ import annotations

import typer


def train() -> None:
    """Run the job that /opt/ml describes. This is an image's entry point."""
    from tensortap.containers.entry import main

    raise typer.Exit(main(["train"]))


def supervise(folder: str) -> None:
    """Run what `tensortap run --image` has planned in a folder."""
    from tensortap.containers.entry import main

    raise typer.Exit(main(["supervise", folder]))
