from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text

from tensortap.core.errors import ConfigError
from tensortap.sdk.cli.output import JsonOption, cell, console, print_json

_SAGEMAKER_PLATFORM = "linux/amd64"


def build(
    framework: Annotated[str, typer.Argument(help="The framework, such as pytorch.")],
    framework_version: Annotated[
        str | None, typer.Option(metavar="VERSION", help="Any supported one, such as 2.6. Default: the pinned one.")
    ] = None,
    py_version: Annotated[str | None, typer.Option(metavar="NAME", help="Such as py312. Default: py311.")] = None,
    cuda: Annotated[bool, typer.Option("--cuda", help="For NVIDIA's GPUs. Default: for the CPU.")] = False,
    platform: Annotated[
        str | None, typer.Option(help="Such as linux/arm64. Default: linux/amd64 with --push, or else the engine's.")
    ] = None,
    base: Annotated[str | None, typer.Option(metavar="IMAGE", help="Default: the official slim Python image.")] = None,
    wheels: Annotated[
        Path | None,
        typer.Option(metavar="DIR", exists=True, file_okay=False, help="Build with no network, from these wheels."),
    ] = None,
    tag: Annotated[str | None, typer.Option(help="Default: the one that estimators look for.")] = None,
    build_arg: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="An argument of the Dockerfile. Repeatable.")
    ] = None,
    push: Annotated[
        bool, typer.Option("--push", help="Publish it: to the registry in --tag, or else to your AWS account's ECR.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Build a Docker image that holds a framework and this tensortap. Prints its tag."""
    from tensortap.containers.images.build import build_image
    from tensortap.containers.images.frameworks import find_framework
    from tensortap.containers.images.push import PushTarget

    chosen = find_framework(framework).variant(framework_version, py_version, cuda)
    tag = tag or chosen.tag
    if any("=" not in argument for argument in build_arg or ()):
        raise ConfigError("Write each --build-arg as NAME=VALUE.")
    arguments = dict(argument.split("=", 1) for argument in build_arg or ())
    destination = PushTarget(tag) if push else None
    platform = platform or (_SAGEMAKER_PLATFORM if push else None)

    progress = console(stderr=True)
    with progress.status("Sending the files to Docker") as status:

        def show(line: str) -> None:
            if line.startswith("Step "):
                progress.print(cell(line), no_wrap=True, overflow="ellipsis")
            status.update(Text(cell(line), no_wrap=True, overflow="ellipsis"))

        image = build_image(
            chosen, show, tag=tag, base=base, wheels=wheels, build_arguments=arguments, platform=platform
        )
        if destination:
            progress.print(cell(f"Pushing {destination.name}"))
            destination.push(show)
            tag = destination.name
    if as_json:
        print_json({"tag": tag, "id": image.id, "framework": chosen.name, "framework_version": image.framework_version})
    else:
        print(tag)
