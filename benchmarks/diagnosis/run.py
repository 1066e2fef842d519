"""Measures the diagnosis on faulty and healthy training runs: detection, localisation and false alarms.

Trials are kept in --trials, so after a change to a rule only the diagnosis runs again. After a change to a run or to
the injector, pass --again. Exits with 1 if a target is missed.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tensortap.trials import Diagnosis, create_trial, diagnose

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tensortap", "diagnosis")
LEAST_DETECTED = 0.9


@dataclass
class Result:
    labels: dict
    diagnosis: Diagnosis
    nan: list | None

    @property
    def problems(self):
        return [finding for finding in self.diagnosis.findings if finding.is_problem]

    @property
    def detected(self):
        return bool(self.problems) and self.problems[0].rule == self.labels["cause"]

    @property
    def localised(self):
        if not self.detected:
            return False
        first, (earliest, latest) = self.problems[0], self.labels["steps"]
        text = f"{first.message} {first.fix}"
        in_place = earliest <= first.step <= latest and self.labels["where"] in first.where
        return in_place and all(words in text for words in self.labels["says"])

    @property
    def is_one_finding(self):
        """Beside the first NaN, which is always listed."""
        return self.detected and {finding.rule for finding in self.problems[1:]} <= {
            "non_finite",
            self.labels.get("also"),
        }

    @property
    def nan_is_exact(self):
        return self.localised and self.nan == self.labels["nan"]

    @property
    def is_right(self):
        if any("The rule failed" in skipped.reason for skipped in self.diagnosis.skipped):
            return False
        if self.labels["cause"] is None:
            return not self.problems
        return self.localised and self.is_one_finding and (not self.labels["nan"] or self.nan_is_exact)


def record(folder, seed=0, quick=False, pattern=""):
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    command = [
        sys.executable,
        Path(__file__).with_name("record.py"),
        folder,
        seed,
        "quick" if quick else "all",
        pattern,
    ]
    subprocess.run([str(word) for word in command], env=environment, check=True)


def judge(folder):
    trial = create_trial(folder / "trial")
    incident = trial.incident()
    nan = incident and [incident.step, incident.stage, incident.layer if incident.stage != "loss" else ""]
    return Result(json.loads((folder / "labels.json").read_text()), diagnose(trial), nan)


def report(title, results):
    """Returns whether the targets are met."""
    faulty = [result for result in results if result.labels["cause"]]
    healthy = [result for result in results if not result.labels["cause"]]
    nans = [result for result in faulty if result.labels["nan"]]
    rows = {
        "first finding is the cause": [result.detected for result in faulty],
        "with the right step and place": [result.localised for result in faulty],
        "and no second finding": [result.localised and result.is_one_finding for result in faulty],
        "NaN's step, stage and layer exact": [result.nan_is_exact for result in nans],
        "healthy runs with a warning": [bool(result.problems) for result in healthy],
        "healthy runs with a note": [bool(result.diagnosis.findings) for result in healthy],
    }
    print(title)
    for name, outcomes in rows.items():
        print(f"  {name:36}{sum(outcomes):4} of {len(outcomes)}")
    detected = sum(result.detected for result in faulty) >= LEAST_DETECTED * len(faulty)
    return detected and all(result.nan_is_exact for result in nans) and not any(r.problems for r in healthy)


def show(result):
    labels = result.labels
    expected = f"{labels['cause']} at {labels['steps']} {labels['where']}" if labels["cause"] else "healthy"
    print(f"{'ok   ' if result.is_right else 'WRONG'} {labels['name']}: {expected}")
    for finding in result.diagnosis.findings:
        print(f"      {finding.severity} {finding.rule} at {finding.step} [{finding.where}] {finding.message}")
        print("".join(f"        + {symptom.rule} at {symptom.step}\n" for symptom in finding.evidence), end="")
    print(
        "".join(f"      {one.rule}: {one.reason}\n" for one in result.diagnosis.skipped if "failed" in one.reason),
        end="",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only the runs whose BATCH/NAME matches this")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--trials", type=Path, default=CACHE)
    parser.add_argument("--again", action="store_true", help="train again, even if the trials are there")
    parser.add_argument("--verbose", action="store_true", help="show the findings of right diagnoses too")
    options = parser.parse_args()

    def chosen(seed):
        for path in sorted((options.trials / f"seed{seed}").glob("*/labels.json")):
            if re.search(options.pattern, f"{json.loads(path.read_text())['batch']}/{path.parent.name}"):
                yield path.parent

    results = []
    for seed in options.seeds:
        for folder in list(chosen(seed)) if options.again else ():
            shutil.rmtree(folder)
        record(options.trials / f"seed{seed}", seed, pattern=options.pattern)
        results += map(judge, chosen(seed))
    if not results:
        parser.error(f"No run matches {options.pattern!r}.")
    for result in results:
        if options.verbose or not result.is_right:
            show(result)
    batches = sorted({result.labels["batch"] for result in results})
    met = [report(batch, [result for result in results if result.labels["batch"] == batch]) for batch in batches]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
