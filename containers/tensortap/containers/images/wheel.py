"""Packs the tensortap that is running into a wheel, whether it was installed from one or runs from a checkout."""

from __future__ import annotations

import base64
import hashlib
import zipfile
from importlib import metadata
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
_EDITABLE = not (_PACKAGE / "dockerfiles").is_dir()
#: site-packages, or the checkout.
_ROOT = _PACKAGE.parents[2 if _EDITABLE else 1]
DOCKERFILES = (_ROOT if _EDITABLE else _PACKAGE) / "dockerfiles"
_WHEEL = b"Wheel-Version: 1.0\nGenerator: tensortap\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def pack_wheel(folder: Path) -> Path:
    """The same files give the same bytes, so that Docker's cache holds."""
    distribution = metadata.distribution("tensortap")
    stem = f"tensortap-{distribution.version}"
    members = {name: path.read_bytes() for name, path in sorted(installed_files().items())}
    members[f"{stem}.dist-info/WHEEL"] = _WHEEL
    for name in ("METADATA", "entry_points.txt"):
        members[f"{stem}.dist-info/{name}"] = (distribution.read_text(name) or "").encode()
    record = "".join(f"{name},sha256={_digest(data)},{len(data)}\n" for name, data in members.items())
    members[f"{stem}.dist-info/RECORD"] = f"{record}{stem}.dist-info/RECORD,,\n".encode()

    path = folder / f"{stem}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for name, data in members.items():
            member = zipfile.ZipInfo(name)
            member.external_attr = 0o100644 << 16
            wheel.writestr(member, data)
    return path


def fingerprint() -> str:
    """Differs between any two tensortaps whose files do, even of one version."""
    digest = hashlib.sha256()
    for name, path in sorted(installed_files().items()):
        digest.update(name.encode() + path.read_bytes())
    return digest.hexdigest()[:32]


def installed_files() -> dict[str, Path]:
    """Maps each name in the wheel to its file. This follows the build settings in pyproject.toml."""
    if _EDITABLE:
        files = {f"tensortap/{path.name}": path for path in _ROOT.glob("*/tensortap/*.py")}
        files["tensortap.pth"] = _ROOT / "injector" / "tensortap.pth"
        trees = {f"tensortap/{part.name}": part for part in _ROOT.glob("*/tensortap/*") if part.name == part.parts[-3]}
        trees |= {"_tensortap_compat": _ROOT / "compat", "tensortap/containers/dockerfiles": DOCKERFILES}
    else:
        files = {"tensortap.pth": _ROOT / "tensortap.pth"}
        trees = {name: _ROOT / name for name in ("tensortap", "_tensortap_compat")}
    for name, tree in trees.items():
        files |= {f"{name}/{path.relative_to(tree).as_posix()}": path for path in tree.rglob("*")}
    return {name: path for name, path in files.items() if path.is_file() and "__pycache__" not in name}


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
