"""Runs the scripts in cases/ under tensortap, and scores the verdicts.

    python benchmarks/profiling/run.py [PATTERN] [--keras PYTHON] [--keep FOLDER]

A fault passes if a warning or an error names a line that is marked `# blame`, or its function, and the rank to blame.
A healthy run passes if it gets no warning and no error, neither at its end nor as a hang while it runs.
"""

from __future__ import annotations

import argparse
import ast
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tensortap.core.errors import TensortapError
from tensortap.trials import Finding, create_trial, diagnose
from tensortap.trials.rules import evaluate
from tensortap.trials.rules.builtin.hangs import hang

CASES = Path(__file__).parent / "cases"
HANG_SECONDS = 4
LONGEST_SECONDS = 120


def labels_of(script: Path) -> dict[str, str]:
    return dict(re.findall(r"^(kind|ranks|rank|framework): (\S+)", script.read_text(), re.MULTILINE))


def blamed(script: Path) -> Iterator[str]:
    """Patterns for the marked lines and their functions. A statement may begin on an earlier line."""
    text = script.read_text()
    for line in (number for number, code in enumerate(text.splitlines(), 1) if code.endswith("# blame")):
        around = [n for n in ast.walk(ast.parse(text)) if isinstance(n, ast.stmt) and n.lineno <= line <= n.end_lineno]
        yield from (rf"{script.name}:{number}\b" for number in range(around[-1].lineno, line + 1))
        functions = [node.name for node in around if isinstance(node, ast.FunctionDef)]
        yield from (rf"\b{name} at {script.name}:|{script.name}:\d+, in {name}\b" for name in functions[-1:])


def start(script: Path, python: str, folder: Path, ranks: int) -> list[subprocess.Popen[bytes]]:
    config = {"LocalPath": "trial", "HookParameters": {"hang_seconds": HANG_SECONDS}}
    (folder / "config.json").write_text(json.dumps(config))
    with socket.create_server(("127.0.0.1", 0)) as free:
        group = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    # Ranks are started bare, since a launcher would end the others when one fails.
    supervisor = [sys.executable, "-m", "tensortap", "run", "--config", "config.json", "--out", "trial", "--"]
    command = [*supervisor * (ranks == 1), python, script]
    workers = []
    with (folder / "output").open("w") as output:
        for rank in range(ranks):
            as_rank = {**group, "RANK": str(rank), "LOCAL_RANK": str(rank), "TENSORTAP_CONFIG": "config.json"}
            variables = {**os.environ, **(as_rank if ranks > 1 else {"TENSORTAP_STOP_GRACE": "0"})}
            streams = {"stdout": output, "stderr": output}
            workers.append(subprocess.Popen(command, cwd=folder, env=variables, start_new_session=True, **streams))
    return workers


def problems_of(script: Path, python: str, folder: Path, ranks: int) -> list[Finding]:
    """A hang that is reported while the job runs is the verdict."""
    workers = start(script, python, folder, ranks)
    deadline = time.monotonic() + LONGEST_SECONDS
    try:
        while any(worker.poll() is None for worker in workers) and time.monotonic() < deadline:
            time.sleep(0.5)
            with suppress(TensortapError):
                if hangs := [one for one in evaluate(hang, create_trial(folder / "trial")).findings if one.is_problem]:
                    return hangs
    finally:
        for worker in workers:
            with suppress(ProcessLookupError):
                os.killpg(worker.pid, signal.SIGKILL if ranks > 1 else signal.SIGTERM)
            worker.wait()
    while create_trial(folder / "trial").status == "running":  # a worker that was killed reads as lost after a while
        time.sleep(2)
    return [finding for finding in diagnose(folder / "trial").findings if finding.is_problem]


def passes(script: Path, problems: list[Finding]) -> bool:
    labels = labels_of(script)
    if labels["kind"] == "healthy":
        return not problems
    rank = rf"(rank |worker_){labels['rank']}\b" if "rank" in labels else ""
    place = "|".join(blamed(script))
    texts = (f"{finding.where} {finding.message}" for finding in problems)
    return any(re.search(place, text) and re.search(rank, text, re.IGNORECASE) for text in texts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--keras", metavar="PYTHON", help="an interpreter with TensorFlow; or those cases are left out")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the trials there")
    options = parser.parse_args()
    scores: dict[bool, list[bool]] = {False: [], True: []}
    with tempfile.TemporaryDirectory() as scratch:
        for script in sorted(CASES.glob("*.py")):
            labels = labels_of(script)
            python = options.keras if labels.get("framework") == "keras" else sys.executable
            if python and re.search(options.pattern, f"{labels['kind']}/{script.stem}"):
                folder = Path(tempfile.mkdtemp(prefix=f"{script.stem}-", dir=options.keep or scratch))
                problems = problems_of(script, python, folder, int(labels.get("ranks", 1)))
                scores[labels["kind"] == "healthy"].append(is_right := passes(script, problems))
                print(f"{'ok  ' if is_right else 'MISS'} {labels['kind']}/{script.stem}")
                print(*(f"       {one.rule}: {one.message}\n" for one in problems), sep="", end="", flush=True)
    print(f"Faults named: {sum(scores[False])} of {len(scores[False])}.")
    print(f"Healthy runs with no alarm: {sum(scores[True])} of {len(scores[True])}.")


if __name__ == "__main__":
    main()
