"""What of `source_dir` a job is shipped."""

from __future__ import annotations

import os
from pathlib import Path

import pytest

from tensortap.core.errors import ConfigError
from tensortap.sdk import PyTorch
from tensortap.sdk.backends.source import copy_code, files_below
from tests.support.cli import write_script

pytestmark = pytest.mark.usefixtures("workspace")


def shipped(*files: str) -> list[str]:
    for name in ("train.py", *files):
        write_script(f"src/{name}", "")
    target = Path("../job/code").resolve()
    copy_code(PyTorch("train.py", source_dir="src")._plan(None, None), target)
    assert not any(path.is_symlink() for path in target.rglob("*"))
    return sorted(files_below(str(target)))


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_the_ignore_file_is_read_as_git_reads_its_own(encoding, newline) -> None:
    Path("src").mkdir()
    Path("src/.tensortapignore").write_text("*.ckpt\n# results\n!start.ckpt\n/data\nlogs/\n", encoding, newline=newline)
    kept = ["a/data/loader.py", "a/logs", "a/start.ckpt"]
    assert shipped(*kept, "a/last.ckpt", "data/x", "b/logs/x") == [".tensortapignore", *kept, "train.py"]


def test_an_ignore_file_that_leaves_out_the_script_is_refused() -> None:
    write_script("src/.tensortapignore", "*.py")
    with pytest.raises(ConfigError, match=r"train\.py is left out .* \.tensortapignore"):
        shipped()


def test_one_line_says_what_is_shipped_and_names_a_large_file(capfd) -> None:
    os.truncate(write_script("src/data/blob.bin", ""), 20_000_000)
    shipped()
    (line,) = capfd.readouterr().err.splitlines()
    assert "Shipping 2 files of code, 20.0 MB. The largest is data/blob.bin, 20.0 MB." in line
    assert ".tensortapignore" in line


def test_links_are_followed_but_loops_and_dangling_ones_are_named(capfd) -> None:
    write_script("library/tools.py", "")
    write_script("src/one/x", "")
    write_script("src/two/y", "")
    links = {"a": ".", "b": ".", "up": "..", "gone": "nowhere", "self": "self", "library": "../library"}
    for name, target in {**links, "one/two": "../two", "two/one": "../one"}.items():
        Path("src", name).symlink_to(target)
    assert shipped() == ["library/tools.py", "one/two/y", "one/x", "train.py", "two/one/x", "two/y"]
    said = capfd.readouterr().err
    assert "links to a folder that holds them: a, b, one/two/one, two/one/two, up." in said
    assert "links to nothing: gone, self." in said


def test_a_secret_stays_behind_under_another_name_too(capfd) -> None:
    Path("src").mkdir()
    Path("src/settings").symlink_to(Path(write_script("home/.aws/credentials", "key")).resolve())
    Path("src/variables").symlink_to(Path(write_script("home/.env", "TOKEN=1")).resolve())
    assert shipped(".env.example") == [".env.example", "train.py"]
    assert "they hold secrets: settings, variables." in capfd.readouterr().err
