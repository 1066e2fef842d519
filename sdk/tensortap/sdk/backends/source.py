"""Chooses the files that a job is shipped, and copies them."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from tensortap.containers.contract import hyperparameters as names
from tensortap.containers.contract.transfer import unpack
from tensortap.containers.messages import say
from tensortap.core.errors import ConfigError
from tensortap.sdk.plan import DEFAULT_OUTPUT, JobPlan

#: In a folder that is shipped, it lists what stays behind, in the syntax of .gitignore.
IGNORE_FILE = ".tensortapignore"
_NEVER_CODE = {".git", "__pycache__", DEFAULT_OUTPUT}
_SECRET_FILE = re.compile(
    r"\.env(\.(?!example$|sample$|template$).+)?|.+\.env|\.envrc"
    r"|\.(aws|ssh|gnupg|kube|netrc|pgpass|pypirc|npmrc|git-credentials)|kaggle\.json|.+\.(p12|pfx|ppk)"
)
_SECRET_FOLDERS = {".aws", ".ssh", ".gnupg", ".kube"}
#: As a PEM file of its own, or as a member of a service account's JSON. Code that only speaks of one has no body.
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY( BLOCK)?-----(\s|\\n)+[\w+/:, -]{16}")
_HEAD_BYTES = 16 << 10
#: From this size, the code's largest file is named.
_LARGE_BYTES = 10_000_000
_MOST_NAMED = 10


def copy_code(plan: JobPlan, folder: Path) -> None:
    """Copies the job's source and dependencies into `folder`, and says how much that is."""
    if not (plan.source or plan.dependencies):
        return
    program = names.Hyperparameters(plan.hyperparameters).text(names.PROGRAM)
    if plan.source and os.path.isdir(plan.source):
        _copy(plan.source, folder, plan)
        if not (folder / program).is_file():
            raise ConfigError(f"{program} is left out of {plan.source}. Move it, or take it out of {IGNORE_FILE}.")
    elif plan.source and os.path.basename(plan.source) != program:
        unpack(plan.source, folder)
    elif plan.source:
        _copy(plan.source, folder / program, plan)
    for path in plan.dependencies:
        _copy(path, folder / os.path.basename(path), plan)
    _say_size(folder)


def files_below(top: str) -> dict[str, Path]:
    """Each file below a folder, by its name from there. Links are followed; those that cannot be are named."""
    members = _members_below(Path(top), lambda path: False)
    return {path.relative_to(top).as_posix(): path for path in members if path.is_file()}


def _copy(source: str, target: Path, plan: JobPlan) -> None:
    try:
        if os.path.isdir(source):
            _copy_folder(Path(source), target, plan)
        else:
            shutil.copy(source, target)
    except OSError as error:
        raise ConfigError(f"Cannot copy {source} for the job: {error}. Check it, and the disk of {target}.") from None


def _copy_folder(source: Path, target: Path, plan: JobPlan) -> None:
    # Earlier jobs' results are not code, and the job's own folder must not be copied into itself.
    results = {Path(path).parents[1] for path in (plan.output, plan.trial, plan.tensorboard) if path}
    results.update(target.parents)
    is_ignored = _read_ignore_file(source)
    withheld: list[str] = []

    def is_left_out(path: Path) -> bool:
        name = path.relative_to(source).as_posix()
        if path.name in _NEVER_CODE or path in results or is_ignored(name + "/" * os.path.isdir(path)):
            return True
        if str(path) not in plan.dependencies and _holds_secrets(path):
            withheld.append(name)
            return True
        return any(os.path.exists(path / sign) for sign in ("pyvenv.cfg", "conda-meta"))

    members = _members_below(source, is_left_out)
    target.mkdir(parents=True, exist_ok=True)
    for path in members:
        if path.is_dir():
            (target / path.relative_to(source)).mkdir(exist_ok=True)
        elif path.is_file():
            shutil.copy2(path, target / path.relative_to(source))
    if withheld:
        say(f"Left out of {source}, as they hold secrets: {_listed(withheld)}. To ship one, name it in dependencies.")


def _members_below(top: Path, is_left_out: Callable[[Path], bool]) -> list[Path]:
    """The files and folders below `top`, each folder before what it holds."""
    loops: list[str] = []
    dangling: list[str] = []

    def walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
        real = folder.resolve()
        above |= {real, *real.parents}
        for path in sorted(folder.iterdir()):
            if is_left_out(path):
                continue
            if not os.path.exists(path):
                dangling.append(path.relative_to(top).as_posix())
            elif not path.is_dir():
                yield path
            elif path.is_symlink() and path.resolve() in above:
                loops.append(path.relative_to(top).as_posix())
            else:
                yield path
                yield from walk(path, above)

    members = list(walk(top, frozenset()))
    if loops:
        say(f"Left out of {top}, as they are links to a folder that holds them: {_listed(loops)}.")
    if dangling:
        say(f"Left out of {top}, as they are links to nothing: {_listed(dangling)}.")
    return members


def _read_ignore_file(folder: Path) -> Callable[[str], bool]:
    """The function takes a path from the folder on, with a slash at the end of a folder's."""
    path = folder / IGNORE_FILE
    if not path.is_file():
        return lambda name: False
    from pathspec import GitIgnoreSpec

    data = path.read_bytes()
    try:
        text = data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
        return GitIgnoreSpec.from_lines(text.splitlines()).match_file
    except ValueError as error:
        raise ConfigError(f"{path}: {error}. Write it in UTF-8, with a pattern of .gitignore on each line.") from None


def _holds_secrets(path: Path) -> bool:
    """Whether a file or folder holds credentials, by its name, by what it links to, or by its content."""
    real = Path(os.path.realpath(path))
    if _SECRET_FILE.fullmatch(path.name) or _SECRET_FILE.fullmatch(real.name):
        return True
    if path.is_symlink() and real.parent.name in _SECRET_FOLDERS:
        return True
    if not os.path.isfile(path) or path.suffix in (".py", ".sh"):  # the job needs its code, whatever that holds
        return False
    with path.open("rb") as file:
        return bool(_PRIVATE_KEY.search(file.read(_HEAD_BYTES)))


def _say_size(folder: Path) -> None:
    sizes = {name: path.stat().st_size for name, path in files_below(str(folder)).items()}
    total = sum(sizes.values())
    line = f"Shipping {len(sizes)} file{'s' * (len(sizes) != 1)} of code, {total / 1e6:.1f} MB."
    if total >= _LARGE_BYTES:
        largest = max(sizes, key=sizes.__getitem__)
        line += f" The largest is {largest}, {sizes[largest] / 1e6:.1f} MB. List what may stay behind in {IGNORE_FILE}."
    say(line)


def _listed(paths: list[str]) -> str:
    more = len(paths) - _MOST_NAMED
    return ", ".join(paths[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")
