"""Running scripts with and without tensortap, and holding a trial against the values that a script computed itself."""

import json
import os
import pickle
import subprocess
import sys
import tempfile
import textwrap
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from smdebug import modes
from tensortap.trials import create_trial

SCRIPTS = Path(__file__).parent / "scripts"
EVERYTHING = {"HookParameters": {"save_all": True, "save_interval": 1, "include_workers": "all"}}
HEALTH = {}
BY_NUMPY = {
    "min": np.min,
    "max": np.max,
    "mean": np.mean,
    "std": np.std,
    "l2": lambda x: np.sqrt(np.sum(x * x)),
    "zero_count": lambda x: np.sum(x == 0),
    "nan_count": lambda x: np.isnan(x).sum(),
    "inf_count": lambda x: np.isinf(x).sum(),
}


def environment():
    return {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(SCRIPTS), "HF_HUB_DISABLE_TELEMETRY": "1"}


@dataclass
class Run:
    folder: Path
    code: int
    stdout: str
    stderr: str

    @property
    def trial(self):
        return create_trial(self.folder / "trial")

    @property
    def said(self):
        """Our own lines, but for those that say what was attached."""
        return [
            line for line in self.stderr.splitlines() if line.startswith("tensortap:") and "attached to" not in line
        ]

    def truth(self, rank=0):
        return pickle.loads((self.folder / f"truth{rank}.pickle").read_bytes())


class Runner:
    def __init__(self, folder, server=None):
        self._folder, self._server = folder, server

    def __call__(self, *argv, config=None, env=None, code=0):
        """With a `config`, the trial is written to `trial` in the run's own working folder."""
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        env, argv = dict(env or {}), [str(word) for word in argv]
        if config is not None:
            text = config if isinstance(config, str) else json.dumps({"LocalPath": "trial", **config})
            (folder / "config.json").write_text(text)
            env = {"TENSORTAP_CONFIG": "config.json", **env}
        out, err = folder / "stdout", folder / "stderr"
        if self._server:
            request = {"argv": argv, "cwd": str(folder), "env": env, "stdout": str(out), "stderr": str(err)}
            print(json.dumps(request), file=self._server.stdin, flush=True)
            returned = int(self._server.stdout.readline())
        else:
            with out.open("w") as stdout, err.open("w") as stderr:
                options = {"cwd": folder, "env": {**environment(), **env}, "stdout": stdout, "stderr": stderr}
                returned = subprocess.run([sys.executable, *argv], **options, timeout=240).returncode
        run = Run(folder, returned, out.read_text(), err.read_text())
        assert returned == code, run.stderr[-4000:]
        return run

    def source(self, text, **options):
        """Runs a script given as text, in which the names of scripts/truth.py and `torch` are at hand."""
        script = Path(tempfile.mkdtemp(dir=self._folder), "script.py")
        head = f"import sys; sys.path.insert(0, {str(SCRIPTS)!r})\nfrom truth import *\ntorch.manual_seed(0)\n"
        script.write_text(head + textwrap.dedent(text))
        return self(script, **options)


def assert_values(trial, truth, worker=None, rtol=1e-6):
    """Losses may have been summed in another order; with `rtol=0`, every bit must match."""
    assert truth
    for (name, mode, step), expected in truth.items():
        value = trial.tensor(name).value(step, modes[mode], worker)
        assert (value.dtype, value.shape) == (expected.dtype, expected.shape), (name, mode, step)
        if "oss" in name or "learning_rate" in name:
            np.testing.assert_allclose(value, expected, rtol=rtol, err_msg=f"{name} {mode} {step}")
        else:
            np.testing.assert_array_equal(value, expected, err_msg=f"{name} {mode} {step}")


def assert_statistics(trial, truth, worker=None):
    """The first steps of each mode are always sampled, and losses are kept at every step."""
    for (name, mode, step), expected in truth.items():
        tensor, where = trial.tensor(name), f"{name} {mode} {step}"
        if tensor.has_values:
            np.testing.assert_allclose(tensor.value(step, modes[mode], worker), expected, rtol=1e-6, err_msg=where)
        elif step in (0, 1, 2, 4) and expected.size and (mode == "TRAIN" or tensor.info.kind != "weight"):
            values = (np.abs(expected) if np.iscomplexobj(expected) else expected).astype(np.float64)
            with np.errstate(all="ignore"):
                scale = np.abs(values[np.isfinite(values)]).max(initial=0)
                for statistic, compute in BY_NUMPY.items():
                    found = tensor.reduction_value(step, statistic, modes[mode], worker)
                    np.testing.assert_allclose(
                        found, compute(values), 1e-5, 1e-6 * scale, err_msg=f"{statistic} of {where}"
                    )


def assert_same_steps(trial, truth, in_modes=("TRAIN", "EVAL")):
    for mode in in_modes:
        steps = {step for _, other, step in truth if other == mode}
        assert trial.step_count(modes[mode]) == len(steps), mode


def assert_unchanged(watched, plain):
    """The scripts print a digest of their weights and of the state of all random number generators."""
    assert sorted(watched.stdout.splitlines()) == sorted(plain.stdout.splitlines())
    assert "rank 0" in plain.stdout
    assert watched.said == []
