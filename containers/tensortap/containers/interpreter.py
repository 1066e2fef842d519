"""Finds the interpreter or the program that `tensortap run` is to start: the user's, which need not be ours."""

from __future__ import annotations

import importlib.util
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from tensortap.core.errors import ConfigError
from tensortap.injector.startup import ADAPTERS

SCRIPT_SUFFIXES = (".py", ".pyc", ".pyz")
#: As a command's first word, it stands for `python -m`.
MODULE = "-m"


def resolve_command(command: Sequence[str]) -> tuple[str, ...]:
    """The command with its program's path, or with an interpreter in front of it."""
    first, *rest = command
    if first == MODULE or (first.endswith(SCRIPT_SUFFIXES) and os.path.exists(first)):
        return (_python(), *command)
    if program := _program(first):
        return (program, *rest)
    if first.endswith(".sh") and os.path.isfile(first):
        return (shutil.which("bash") or "sh", *command)
    if os.path.isfile(first) or os.path.isfile(os.path.join(first, "__main__.py")):
        return (_python(), *command)
    raise ConfigError(f"{first!r} is neither a script nor a program on PATH. Check its name.")


def _program(name: str) -> str | None:
    """As the shell finds it, unless we run from a project's environment while none is activated."""
    own = shutil.which(name, path=os.path.dirname(sys.executable))
    if _has_framework() and not _is_activated():
        return own or shutil.which(name)
    return shutil.which(name) or own


def _python() -> str:
    """The `python` on PATH, unless we run from a project's environment that the user has chosen."""
    if _has_framework() and not (_is_activated() and _is_on_path()):
        return sys.executable
    return _python_on_path() or sys.executable


def _python_on_path() -> str | None:
    folders = os.get_exec_path()
    found = (shutil.which(name, path=folder) for folder in folders for name in ("python", "python3"))
    return next(filter(None, found), None)


def _has_framework() -> bool:
    """Whether our environment can train. One that `pipx` or `uv tool` has made for us cannot."""
    return any(importlib.util.find_spec(name) for name in ADAPTERS)


def _is_activated() -> bool:
    """Whether PATH leads into a virtual or conda environment. Conda's base is active in every shell, so it is none."""
    if not (python := _python_on_path()):
        return False
    prefix = Path(python).absolute().parents[1]
    return (prefix / "pyvenv.cfg").exists() or ((prefix / "conda-meta").exists() and not (prefix / "condabin").exists())


def _is_on_path() -> bool:
    """Whether a plain `tensortap` starts this program. Otherwise the user has named it by its path."""
    found = shutil.which("tensortap")
    return found is not None and os.path.realpath(found) == os.path.realpath(sys.argv[0])
