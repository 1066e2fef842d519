"""Builds a framework's image, with the running tensortap in it."""

from __future__ import annotations

import io
import tarfile
import tempfile
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from docker import DockerClient
from packaging.utils import canonicalize_name
from packaging.version import Version

from tensortap.containers.images.engine import EngineError, connect
from tensortap.containers.images.frameworks import Framework, is_release_of
from tensortap.containers.images.wheel import DOCKERFILES, fingerprint, pack_wheel
from tensortap.containers.messages import say
from tensortap.core.errors import ConfigError

#: The longest that a build may be silent.
_SILENCE_SECONDS = 1800
_LABEL = "tensortap.fingerprint"
#: NVIDIA's container runtime mounts the driver into an image that has these.
_CUDA_LINES = """
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
ENV LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/nvidia/lib:/usr/local/nvidia/lib64
"""


@dataclass(frozen=True)
class BuiltImage:
    id: str
    framework_version: str


def build_image(
    framework: Framework,
    show: Callable[[str], None],
    *,
    tag: str | None = None,
    base: str | None = None,
    wheels: Path | None = None,
    build_arguments: Mapping[str, str] | None = None,
    platform: str | None = None,
) -> BuiltImage:
    """Builds the image. `show` gets each line of the build's output. With `wheels`, the build has no network.

    `platform` is one such as "linux/amd64". By default, the image is for the engine's own.
    """
    offline = _offline_wheels(framework, wheels) if wheels else []
    pins = _pins_in_wheels(framework, offline) if wheels else framework.pins()
    arguments = {"BASE_IMAGE": base or framework.base_image, "PIP_NO_INDEX": str(int(bool(wheels)))}
    arguments |= build_arguments or {}
    texts = _context_texts(framework, pins, names_index="TORCH_INDEX" in arguments)
    with connect() as client, tempfile.TemporaryDirectory(prefix="tensortap-") as scratch:
        last_lines: deque[str] = deque(maxlen=12)
        with _write_context(Path(scratch), texts, offline).open("rb") as context:
            for event in client.api.build(
                fileobj=context,
                custom_context=True,
                tag=tag or framework.tag,
                buildargs=arguments,
                platform=platform,
                labels={_LABEL: fingerprint()},
                network_mode="none" if wheels else None,
                forcerm=True,
                decode=True,
                timeout=_SILENCE_SECONDS,
            ):
                if "error" in event:
                    advice = _wheels_advice(framework) if wheels else "With no network, use --base and --wheels."
                    failed = f"The build{f' for {platform}' if platform else ''} failed: {event['error']}"
                    raise EngineError("\n".join([*last_lines, failed, advice]))
                for line in filter(str.strip, event.get("stream", "").splitlines()):
                    last_lines.append(line)
                    show(line)
        image = client.images.get(tag or framework.tag)
    if platform and platform.split("/")[:2] != [image.attrs["Os"], image.attrs["Architecture"]]:
        raise EngineError(
            f"The image is for {image.attrs['Os']}/{image.attrs['Architecture']}, as its base is, and not for "
            f"{platform}. Get that base with `docker pull --platform {platform} {arguments['BASE_IMAGE']}`."
        )
    return BuiltImage(str(image.id), pins[framework.package].removesuffix(".*"))


def has_this_tensortap(client: DockerClient, image: str) -> bool:
    """An image that is made from ours inherits the label, whatever it removes, so only the last step counts."""
    steps = client.images.get(image).history()
    return bool(steps) and f"{_LABEL}={fingerprint()}" in steps[0].get("CreatedBy", "")


def _wheels_advice(framework: Framework) -> str:
    return (
        f"Fill the folder with `pip wheel --wheel-dir DIR '.[{framework.name}]'` in a clone of tensortap, "
        "on the base image's platform and version of Python."
    )


def _offline_wheels(framework: Framework, folder: Path) -> list[Path]:
    """tensortap's own wheel is left out: it may be of another version, and would spoil the cache of the rest."""
    names = {path: _package(path) for path in sorted(folder.glob("*.whl"))}
    needed = {canonicalize_name(requirement.name) for requirement in framework.requirements() if not requirement.marker}
    if lacking := sorted(needed - set(names.values())):
        raise ConfigError(f"{folder} has no wheel of {', '.join(lacking)}. {_wheels_advice(framework)}")
    if framework.cuda and not any(name.startswith("nvidia-") for name in names.values()):
        raise ConfigError(f"{folder} has no wheels of NVIDIA's libraries, so the image would use no GPU. Add them.")
    return [path for path, name in names.items() if name != "tensortap"]


def _pins_in_wheels(framework: Framework, wheels: list[Path]) -> dict[str, str]:
    """The version to install of each package: the pinned one if it is among the wheels, or else the newest there."""
    pins = {}
    for package, pinned in framework.pins().items():
        offered = {Version(wheel.name.split("-")[1]).public for wheel in wheels if _package(wheel) == package}
        wanted = pinned.removesuffix(".*")
        if matching := [version for version in offered if is_release_of(version, wanted)]:
            pins[package] = max(matching, key=Version)
        elif framework.other_version and offered:
            raise ConfigError(f"The folder has no wheel of {package} {wanted}, only of {', '.join(sorted(offered))}.")
        elif offered:
            pins[package] = max(offered, key=Version)
            say(f"The folder has no wheel of {package} {pinned}, so the image gets {package} {pins[package]}.")
        else:
            say(f"The folder has no wheel of {package}, so it is left out of the image.")
    return pins


def _package(wheel: Path) -> str:
    return canonicalize_name(wheel.name.partition("-")[0])


def _context_texts(framework: Framework, pins: Mapping[str, str], names_index: bool) -> dict[str, str]:
    """The Dockerfile and the lists of requirements. `names_index` is whether the user chose PyTorch's index."""
    extras = {framework.package: framework.cuda_extra} if framework.cuda else {}
    requirements = [f"{package}{extras.get(package, '')}=={version}" for package, version in pins.items()]
    # What this list holds comes from PyTorch's index of CPU builds. The build that pip finds by itself has CUDA.
    from_own_index = "" if framework.cuda and not names_index else f"{framework.package}=={pins[framework.package]}\n"
    return {
        "Dockerfile": (DOCKERFILES / f"{framework.name}.Dockerfile").read_text() + _CUDA_LINES * framework.cuda,
        "wheels/framework.txt": from_own_index,
        "wheels/requirements.txt": "".join(f"{needed}\n" for needed in (*framework.requirements(), *requirements)),
    }


def _write_context(scratch: Path, texts: Mapping[str, str], wheels: list[Path]) -> Path:
    """Writes the build context. It holds only these files, so nothing else of the user's can land in a layer."""
    own = pack_wheel(scratch)
    path = scratch / "context.tar"
    with tarfile.open(path, "w") as context:
        for name, text in texts.items():
            context.addfile(_member(name, len(text.encode())), io.BytesIO(text.encode()))
        for folder, wheel in [("tensortap", own), *(("wheels", wheel) for wheel in wheels)]:
            with wheel.open("rb") as file:
                context.addfile(_member(f"{folder}/{wheel.name}", wheel.stat().st_size), file)
    return path


def _member(name: str, size: int) -> tarfile.TarInfo:
    member = tarfile.TarInfo(name)
    member.size = size
    return member
