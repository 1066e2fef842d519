"""A costly script is run once, and many tests, in any test process, look at what it left."""

from __future__ import annotations

import json
import os
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pytest
from filelock import FileLock

from tensortap.trials import create_trial
from tests.support.offline import BUCKET


@dataclass(frozen=True)
class Run:
    folder: Path

    def __getitem__(self, name: str):
        """What the script has put in seen.json."""
        return json.loads((self.folder / "seen.json").read_text())[name]

    @property
    def log(self) -> str:
        return (self.folder / "log.txt").read_text()

    def trial(self, path: str, attempt: int = -1):
        return create_trial(self.folder / path.replace(BUCKET, "s3"), attempt=attempt)


def once(factory: pytest.TempPathFactory, name: str, work: Callable[[Path], subprocess.CompletedProcess[str]]) -> Run:
    base = factory.getbasetemp()
    run = Run((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / name)
    run.folder.mkdir(exist_ok=True)
    with FileLock(run.folder / "lock", timeout=590):
        if not (run.folder / "log.txt").exists():
            result = work(run.folder)
            (run.folder / "log.txt").write_text(f"{result.stdout}\n{result.stderr}\nExit code {result.returncode}")
    assert run.log.endswith("Exit code 0"), run.log[-6000:]
    return run
