"""The kit: a copy of tensortap that runs in any image or environment without being installed.

__main__.py   what the image's `python3` is started on
site/         tensortap as its wheel holds it, and a sitecustomize.py that turns injection on
libraries/    boto3 and what it needs, which are pure Python
"""

from __future__ import annotations

import importlib.util
import shutil
import zipfile
from pathlib import Path

from tensortap.containers.images.wheel import installed_files

START = Path(__file__).with_name("start.py")
_LIBRARIES = ("boto3", "botocore", "s3transfer", "jmespath", "dateutil", "urllib3", "six")
#: Of botocore's hundreds of models: those that we call, and those through which credentials are found.
_SERVICES = ("s3", "sagemaker", "sts", "sso", "sso-oidc", "signin")


def write_kit(folder: Path, with_libraries: bool) -> None:
    """Compiled files come along, and spare an image with the same version of Python some seconds."""
    for name, source in _files(with_libraries).items():
        target = folder / name
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(source, target)
        if source.suffix == ".py" and (compiled := Path(importlib.util.cache_from_source(str(source)))).exists():
            (target.parent / "__pycache__").mkdir(exist_ok=True)
            shutil.copy(compiled, target.parent / "__pycache__")


def link_kit(folder: Path) -> None:
    """Makes a kit's `site` folder out of links, for this machine. It holds none of our environment's other packages."""
    for name, source in _files(with_libraries=False).items():
        parts = Path(name).parts[1:]
        if len(parts) == 1:
            shutil.copy(source, folder / parts[0])
        elif parts[2:] == ("__init__.py",):
            (folder / parts[0]).mkdir(exist_ok=True)
            (folder / parts[0] / parts[1]).symlink_to(source.parent)


def pack_kit(path: Path) -> None:
    """Writes the kit as one zip file, which Python can run."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive:
        for name, source in _files(with_libraries=True).items():
            archive.write(source, name)


def _files(with_libraries: bool) -> dict[str, Path]:
    files = {f"site/{name}": path for name, path in installed_files().items()}
    files |= {"__main__.py": START, "site/sitecustomize.py": START.with_name("sitecustomize.py")}
    for spec in filter(None, map(importlib.util.find_spec, _LIBRARIES if with_libraries else ())):
        origin = Path(str(spec.origin))
        top = origin.parent if spec.submodule_search_locations else origin
        files |= {f"libraries/{path.relative_to(top.parent)}": path for path in _needed(top)}
    return files


def _needed(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if path.name == "__pycache__" or (path.parent.name == "data" and path.name not in _SERVICES):
        return []
    return [file for member in sorted(path.iterdir()) for file in _needed(member)]
