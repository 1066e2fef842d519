"""Step time under our profile, TraceML and py-spy, over step time without any.

    python benchmarks/profiling/peers.py PYTHON

PYTHON has the same PyTorch, traceml-ai and py-spy. Those start processes of their own, so the commands cannot be
paused in turn as overhead.py does. They run one after another, in several rounds.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

BENCHMARKS = Path(__file__).parents[1]
sys.path.insert(0, str(BENCHMARKS))
from overhead import STEADY_MALLOC  # noqa: E402

STEPS = {"cnn": "60", "mlp": "2500"}
#: TraceML needs each step of a plain loop inside its context manager.
WITH_TRACEML = f"""
import contextlib, sys
sys.path.insert(0, {str(BENCHMARKS)!r})
import traceml_ai, workloads
traceml_ai.init(mode="auto")
def attach(model, criterion):
    step = contextlib.ExitStack()
    def begin(_=None):
        step.close()
        step.enter_context(traceml_ai.trace_step(model))
    begin()
    return begin
workloads.main(*sys.argv[1:], attach=attach)
"""
OURS = {"tensortap, the profile and the losses": {"health_record": False}, "tensortap, by default": {}}


def seconds(argv: list[object], folder: str, **variables: str) -> float:
    environment = {**os.environ, **STEADY_MALLOC, **variables}
    done = subprocess.run(list(map(str, argv)), cwd=folder, env=environment, capture_output=True, text=True)
    if not (found := re.search(r'"seconds": ([\d.]+)', done.stdout)):
        raise SystemExit(f"This failed: {argv}\n{done.stdout}{done.stderr}")
    return float(found[1])


def one_round(workload: str, python: Path) -> dict[str, float]:
    script = [BENCHMARKS / "workloads.py", workload, STEPS[workload]]
    with tempfile.TemporaryDirectory() as folder:
        found = {"plain": seconds([sys.executable, *script], folder)}
        for label, parameters in OURS.items():
            Path(folder, "config.json").write_text(json.dumps({"HookParameters": parameters}))
            found[label] = seconds([sys.executable, *script], folder, TENSORTAP_CONFIG="config.json")
        Path(folder, "traced.py").write_text(WITH_TRACEML)
        traceml = [python.with_name("traceml"), "run", "traced.py", "--args", *script[1:]]
        found["TraceML"] = seconds(traceml, folder, OMP_NUM_THREADS=str(os.cpu_count()))
        spy = [python.with_name("py-spy"), "record", "--output", "flame.svg", "--", python, *script]
        found["py-spy"] = seconds(spy, folder)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    for workload in STEPS:
        rounds = [one_round(workload, options.python) for _ in range(options.rounds)]
        for label in rounds[0]:
            ratios = [one[label] / one["plain"] for one in rounds]
            print(
                f"{workload} {label:40}{statistics.median(ratios):6.2f}  {min(ratios):.2f}-{max(ratios):.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
