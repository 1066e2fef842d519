from __future__ import annotations

import typer


def train() -> None:
    """Run the job that /opt/ml describes. This is an image's entry point."""
    from tensortap.containers.train import main

    raise typer.Exit(main())
