"""Step time with capture over step time without, for Keras, MXNet or JAX. Run it with that framework's interpreter."""

from __future__ import annotations

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

from overhead import RECORDS, STEADY_MALLOC
from turns import Command, Timing, compare

#: The records of each workload, with their targets. TensorBoard's histograms are there to compare with.
TARGETS = {
    "keras": {"health": 1.03, "statistics": 1.10, "tensorboard": None},
    "keras-xla": {"health": 1.03, "statistics": 1.10},
    "jax": {"health": 1.03},
    "jax-waiting": {"health": 1.03},
    "mxnet": {"health": 1.05},
    "mxnet-hybridized": {"health": 1.05},
}


def command(workload: str, record: str, steps: int, folder: Path) -> Command:
    variables = dict(STEADY_MALLOC)
    if record == "tensorboard":
        workload += "-tensorboard"
    elif record in RECORDS:
        config = folder / f"{record}.json"
        config.write_text(json.dumps({"LocalPath": str(folder / record), **RECORDS[record][0]}))
        variables["TENSORTAP_CONFIG"] = str(config)
    script = Path(__file__).with_name("other_workloads.py")
    return Command([sys.executable, str(script), workload, str(steps)], variables)


def measure(workload: str, records: list[str], steps: int) -> list[Timing]:
    with tempfile.TemporaryDirectory() as folder:
        return compare([command(workload, record, steps, Path(folder)) for record in records])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=TARGETS)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--records", nargs="+", choices=TARGETS["keras"], default=list(TARGETS["keras"]))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print(f"{'workload':18}{'record':13}{'median':>7}{'range':>11}{'target':>8}{'ms/step':>9}  same weights")
    for workload in options.workloads:
        targets = {name: target for name, target in TARGETS[workload].items() if name in options.records}
        targets = {"plain": None, **targets}
        repeats = [measure(workload, list(targets), options.steps) for _ in range(options.repeats)]
        for (record, target), runs in zip(targets.items(), zip(*repeats, strict=True), strict=True):
            ratios, step = [run.ratio for run in runs], statistics.median(run.ms_per_step for run in runs)
            figures = f"{statistics.median(ratios):7.3f}{min(ratios):6.2f}-{max(ratios):.2f}{target or '':>8}"
            print(f"{workload:18}{record:13}{figures}{step:9.1f}  {all(run.same_weights for run in runs)}", flush=True)


if __name__ == "__main__":
    main()
