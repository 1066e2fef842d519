import random
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fuzz.targets import TARGETS
from tests.support import REPOSITORY

FOUND = Path(__file__).with_name("found")


@pytest.mark.parametrize("file", sorted(FOUND.iterdir()), ids=lambda file: file.name)
def test_what_once_broke_a_parser_now_gives_one_of_our_errors_or_none(file, tmp_path):
    assert TARGETS[file.name.partition("-")[0]](file.read_bytes(), tmp_path) is None


@pytest.mark.parametrize("target", TARGETS)
def test_atheris_finds_nothing_in_a_short_seeded_run(target, tmp_path, tmp_path_factory, monkeypatch):
    rng = random.Random(0)
    for number in range(20):
        (tmp_path / str(number)).write_bytes(rng.randbytes(24))
    runs = {"config": 5000, "views": 25}.get(target, 60)
    argv = [sys.executable, "-m", "tests.fuzz", target, f"-runs={runs}", "-seed=1", f"-artifact_prefix={tmp_path}/"]
    monkeypatch.setenv("TMPDIR", str(tmp_path_factory.mktemp("scratch")))
    result = subprocess.run([*argv, tmp_path], cwd=REPOSITORY, capture_output=True, text=True, errors="replace")
    assert (result.returncode, "\nDone " in result.stderr) == (0, True), result.stderr[-3000:]
