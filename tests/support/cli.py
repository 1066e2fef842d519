"""The `tensortap` command, run as a user runs it."""

from __future__ import annotations

import json
import subprocess
import sysconfig
import textwrap
from pathlib import Path
from typing import Any

TENSORTAP = str(Path(sysconfig.get_path("scripts"), "tensortap"))


def tensortap(*arguments: object, code: int | None = 0, program: object = TENSORTAP, **options: Any) -> Any:
    """Checks the exit code, unless `code` is None. `options` are those of `subprocess.run`."""
    options = {"text": True, "timeout": 500, **({} if "input" in options else {"input": ""}), **options}
    result = subprocess.run([str(part) for part in (program, *arguments)], capture_output=True, **options)
    assert code in (None, result.returncode), f"Exit code {result.returncode}:\n{result.stdout}\n{result.stderr}"
    return result


def tensortap_json(*arguments: object, **options: Any) -> Any:
    """Python's parser would take NaN, which is not JSON."""

    def refuse(constant: str) -> None:
        raise AssertionError(f"{constant} is not JSON.")

    return json.loads(tensortap(*arguments, "--json", **options).stdout, parse_constant=refuse)


def write_script(path: str | Path, code: str) -> str:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(textwrap.dedent(code))
    return str(path)
