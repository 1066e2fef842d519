from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from tensortap.containers.interpreter import MODULE
from tensortap.core import environment
from tensortap.core.errors import ConfigError
from tensortap.sdk.backends.docker.resources import DEFAULT_SHM_SIZE, parse_gpus, parse_shm_size
from tensortap.sdk.cli.launch import plan_run, run_here, run_in_image


def run(
    command: Annotated[list[str], typer.Argument(help="A script and its arguments, or after -- any command.")],
    module: Annotated[bool, typer.Option(MODULE, help="Run the module that follows, as `python -m` does.")] = False,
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
    image: Annotated[
        str | None, typer.Option(help="Run in this Docker image. It needs Python 3.10+ and NumPy, but not tensortap.")
    ] = None,
    gpus: Annotated[str | None, typer.Option(help="With --image: all, a number, or such as device=0,2.")] = None,
    shm_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help=f"With --image: shared memory. Default: {DEFAULT_SHM_SIZE}.")
    ] = None,
) -> None:
    """Run a training script, unedited, and record it. Exits with the script's code."""
    parse_gpus(gpus, "--gpus")
    parse_shm_size(shm_size, "--shm-size")
    if (gpus or shm_size) and not image:
        raise ConfigError("--gpus and --shm-size are for a container. Add --image, or remove them.")
    if list(command) == [MODULE]:
        raise ConfigError("-m needs a module. Name it, as for `python -m`.")
    plan = plan_run([MODULE, *command] if module else command, config, out)
    raise typer.Exit(run_in_image(plan, image, gpus, shm_size) if image else run_here(plan))
