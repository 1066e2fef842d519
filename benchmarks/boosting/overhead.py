"""Training time with capture over the time without, for boosting jobs of about ten seconds. The target is 1.03.

Run it in the boosting environment. The time runs from the making of the data sets to the saved model.
"""

import argparse
import itertools
import json
import math
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from turns import Command, compare

#: Rows and rounds. What runs at every round weighs more on a small table.
JOBS = ((100_000, 400), (10_000, 2500))


def measure(library, rows, rounds):
    argv = [sys.executable, str(Path(__file__).with_name("workload.py")), library, str(rows), str(rounds)]
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "config.json")
        config.write_text(json.dumps({"LocalPath": str(Path(folder, "trial"))}))
        timings = compare([Command(argv, {}), Command(argv, {"TENSORTAP_CONFIG": str(config)})])
        if not Path(folder, "trial").exists():
            sys.exit("Nothing was recorded. Install tensortap in this environment.")
        return timings


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the numbers of rounds")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print(f"{'library':10}{'rows':>8}{'rounds':>8}{'median':>8}{'range':>11}{'seconds':>9}  same model")
    for library, (rows, rounds) in itertools.product(("xgboost", "lightgbm"), JOBS):
        rounds = math.ceil(options.scale * rounds)
        plain, recorded = zip(*(measure(library, rows, rounds) for _ in range(options.repeats)), strict=True)
        ratios = [one.ratio for one in recorded]
        seconds = statistics.median(one.ms_per_step for one in plain) * rounds / 1000
        figures = f"{statistics.median(ratios):8.3f}{min(ratios):6.2f}-{max(ratios):.2f}{seconds:9.1f}"
        print(f"{library:10}{rows:8}{rounds:8}{figures}  {all(one.same_weights for one in recorded)}", flush=True)


if __name__ == "__main__":
    main()
