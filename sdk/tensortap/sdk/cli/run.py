from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from tensortap.core import environment
from tensortap.sdk.run import plan_run, run_here, run_in_image


def run(
    command: Annotated[list[str], typer.Argument(help="A script and its arguments, or after -- any command.")],
    config: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            envvar=[environment.CONFIG, environment.SMDEBUG_CONFIG],
            help="A debughookconfig.json. Default: the health record.",
        ),
    ] = None,
    out: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="The trial's folder or s3:// path. Default: a new folder in ./trials-out."),
    ] = None,
    image: Annotated[str | None, typer.Option(help="Run in this Docker image, which must have tensortap.")] = None,
) -> None:
    """Run a training script, unedited, and record it. Exits with the script's code."""
    plan = plan_run(command, config, out)
    raise typer.Exit(run_in_image(plan, image) if image else run_here(plan))
