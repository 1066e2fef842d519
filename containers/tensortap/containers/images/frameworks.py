"""The frameworks that have an image. Adding one takes a row here and in pins.txt, an extra and a Dockerfile."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from tensortap.core.errors import ConfigError, did_you_mean

OLDEST_PYTHON = (3, 10)
#: The Python of the default images, and the newest that has the NumPy that MXNet needs.
_PYTHON = "3.11"
#: Packages whose releases follow the framework's, with the same first two numbers.
_IN_STEP = ("tf-keras",)


def python_of(py_version: str) -> tuple[int, int] | None:
    """The version in a name such as "py312". None for "py3" and for any other text."""
    found = re.fullmatch(r"py(\d)(\d+)", py_version)
    return (int(found[1]), int(found[2])) if found else None


def is_release_of(version: str, wanted: str) -> bool:
    """Whether `version` is `wanted` or one of its releases, as 2.6.1+cpu is of 2.6."""
    return f"{version.partition('+')[0]}.".startswith(f"{wanted}.")


def pin_table() -> dict[str, list[str]]:
    """The rows of pins.txt, by name."""
    lines = (Path(__file__).parents[1] / "pins.txt").read_text().splitlines()
    rows = [line.split() for line in lines if line and not line.startswith("#")]
    return {name: pins for name, *pins in rows}


@dataclass(frozen=True)
class Framework:
    """A framework's image.

    Attributes:
        name: Also the name of its extra, of its row in pins.txt and of its file in dockerfiles/.
        package: Its distribution.
        cuda_extra: The package's extra that brings CUDA's libraries. None if pip cannot bring them.
        newest_python: The last version of Python that it runs on, if there is one.
        python: The version of Python in the default base image.
        other_version: The version of the framework, if it is not the pinned one.
        cuda: Whether the image is for NVIDIA's GPUs.
    """

    name: str
    package: str
    cuda_extra: str | None = ""
    newest_python: str | None = None
    python: str = _PYTHON
    other_version: str | None = None
    cuda: bool = False

    def variant(self, version: str | None = None, py_version: str | None = None, cuda: bool = False) -> Framework:
        """The image for an estimator's `framework_version` and `py_version`. Raises `ConfigError` if there is none."""
        if version is not None and not self.supports(version):
            raise ConfigError(
                f"There is no image for framework_version={version!r}: tensortap supports {self.package}"
                f"{self.supported}. Give a version such as {self.version!r}, or an image_uri."
            )
        if cuda and self.cuda_extra is None:
            raise ConfigError(
                f"There is no CUDA image for {self.name}, as its wheels do not bring CUDA. Give an image_uri with "
                "CUDA, Python 3.10+ and the framework, or use a CPU instance."
            )
        is_pinned = version is None or is_release_of(self.version, version)
        return replace(self, python=self._python(py_version), other_version=None if is_pinned else version, cuda=cuda)

    def _python(self, py_version: str | None) -> str:
        if py_version in (None, "py3"):
            return self.python
        wanted = python_of(str(py_version))
        newest = python_of(_py_version(self.newest_python or ""))
        if wanted is None or wanted < OLDEST_PYTHON or (newest and wanted > newest):
            until = f"to {self.newest_python}" if newest else "or later"
            raise ConfigError(
                f"There is no image for py_version={py_version!r}: tensortap needs Python 3.10 {until} for "
                f"{self.name}. Give a name such as {_py_version(self.python)!r}, or leave it out."
            )
        return f"{wanted[0]}.{wanted[1]}"

    @property
    def supported(self) -> SpecifierSet:
        return next(needed.specifier for needed in self.requirements() if needed.name == self.package)

    def supports(self, version: object) -> bool:
        return (
            isinstance(version, str) and bool(re.fullmatch(r"\d+(\.\d+){1,2}", version)) and version in self.supported
        )

    @property
    def base_image(self) -> str:
        return f"python:{self.python}-slim"

    @property
    def tag(self) -> str:
        parts = [metadata.version("tensortap"), self.other_version, self._other_python, self.cuda and "cuda"]
        return f"tensortap-{self.name}:{'-'.join(part for part in parts if part)}"

    @property
    def build_command(self) -> str:
        options = [
            self.other_version and f"--framework-version {self.other_version}",
            self._other_python and f"--py-version {self._other_python}",
            self.cuda and "--cuda",
        ]
        return " ".join(["tensortap build", self.name, *(option for option in options if option)])

    @property
    def _other_python(self) -> str | None:
        return None if self.python == _PYTHON else _py_version(self.python)

    @property
    def version(self) -> str:
        return self.other_version or self.pins()[self.package]

    def pins(self) -> dict[str, str]:
        """The version of each of the framework's packages in its image. "2.6.*" is the newest release of 2.6."""
        pinned = dict(pin.split("==") for pin in pin_table()[self.name])
        if self.other_version is None:
            return pinned
        series = ".".join(self.other_version.split(".")[:2]) + ".*"
        own = series if self.other_version.count(".") == 1 else self.other_version
        return {self.package: own, **{package: series for package in pinned if package in _IN_STEP}}

    def requirements(self) -> list[Requirement]:
        """The requirements of `pip install tensortap[name]`, besides tensortap."""
        needed = []
        for requirement in map(Requirement, metadata.requires("tensortap") or ()):
            if requirement.marker and "extra" in str(requirement.marker):
                if not requirement.marker.evaluate({"extra": self.name, "python_version": self.python}):
                    continue
                requirement.marker = None
            needed.append(requirement)
        return needed


def _py_version(python: str) -> str:
    return f"py{python.replace('.', '')}"


FRAMEWORKS = {
    framework.name: framework
    for framework in [
        Framework("pytorch", "torch"),
        Framework("tensorflow", "tensorflow", cuda_extra="[and-cuda]"),
        Framework("mxnet", "mxnet", cuda_extra=None, newest_python=_PYTHON),
        Framework("xgboost", "xgboost"),
    ]
}


def find_framework(name: str) -> Framework:
    if name not in FRAMEWORKS:
        raise ConfigError(
            f"There is no image for {name!r}.{did_you_mean(name, FRAMEWORKS)} Use {', '.join(FRAMEWORKS)}."
        )
    return FRAMEWORKS[name]
