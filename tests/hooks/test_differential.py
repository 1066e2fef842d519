"""The same programs under the real smdebug and under us. docs/migration.md lists what is meant to differ."""

import os
import pickle
import subprocess

import numpy as np
import pytest
from filelock import FileLock

from tests.frameworks.running import ONE_THREAD, interpreter
from tests.hooks.running import SCRIPTS, run_in
from tests.support import CACHE, missing

PEER = CACHE / "peer"
ENVIRONMENTS = {"pytorch": "pytorch", "mxnet": "mxnet", "tensorflow": "tensorflow-estimator"}
PROGRAMS = {
    "pytorch": [
        "defaults",
        "everything",
        "repeated_layers",
        "modes",
        "long_evaluation",
        "reductions",
        "json_config",
        "shapes",
        "chosen_tensors",
        "own_values",
        "changed_on_the_way",
        "two_models",
        "subclass",
    ],
    "mxnet": ["everything", "one_block", "hybridized"],
    "tensorflow": ["fit", "tape", "session"],
}


def run_real(framework, script, folder):
    """With no network, in the peer's environment, or with the peer's smdebug put into that of another framework."""
    if not (PEER / ".installed").exists():
        missing("The real smdebug is not installed. `make peer` installs it.")
    unshare = ["unshare", "--net", "--map-root-user"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        missing("This user cannot make a network namespace with `unshare`.")
    python, variables = PEER / "bin" / "python", {"SMDEBUG_TRAINING_END_DELAY_REFRESH": "0"}
    if framework != "pytorch":
        (packages,) = PEER.glob("lib/python*/site-packages")
        (folder / "path").mkdir()
        (folder / "path" / "smdebug").symlink_to(packages / "smdebug")
        python = interpreter(ENVIRONMENTS[framework])
        variables |= {"PYTHONPATH": str(folder / "path"), "PEER_PACKAGES": str(packages)}
        variables |= {"PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION": "python"}
    env = {**os.environ, **ONE_THREAD, **variables}
    result = subprocess.run(
        [*unshare, python, script], cwd=folder, env=env, capture_output=True, text=True, timeout=500
    )
    assert result.returncode == 0, result.stderr[-4000:]


def run_ours(framework, script, folder):
    assert "tensortap:" not in run_in(ENVIRONMENTS[framework], script, cwd=folder).stderr


def trials(shared, framework, program):
    """The real one's and ours. The second test process starts with the other run, rather than wait for the first."""
    found, runs = {}, {"real": run_real, "ours": run_ours}
    for side in sorted(runs, reverse=os.environ.get("PYTEST_XDIST_WORKER") == "gw1"):
        folder = shared / f"differential-{framework}-{side}"
        with FileLock(f"{folder}.lock", timeout=560):
            if not folder.exists():
                folder.mkdir()
                runs[side](framework, SCRIPTS / f"{framework}_programs.py", folder)
        found[side] = pickle.loads((folder / f"{program}.pickle").read_bytes())
    assert (found["real"]["version"], found["ours"]["version"]) == ("1.0.34", "1.0.34+tensortap")
    return found["real"], found["ours"]


def assert_same(real, ours, where):
    assert ours.keys() == real.keys(), where
    if "value" in real:
        assert ours["value"][:2] == real["value"][:2], where
        np.testing.assert_allclose(ours["value"][2], real["value"][2], rtol=1e-6, atol=1e-7, err_msg=where)
    else:
        assert next(iter(ours.values())) == pytest.approx(next(iter(real.values())), rel=1e-4, abs=1e-6), where


@pytest.mark.parametrize(("framework", "program"), [(name, one) for name, some in PROGRAMS.items() for one in some])
def test_steps_modes_names_collections_and_values_are_the_same(shared, framework, program):
    real, ours = trials(shared, framework, program)
    assert real["tensors"]
    for part in ("steps", "modes", "workers", "collections"):
        assert ours[part] == real[part], part
    assert ours["tensors"].keys() == real["tensors"].keys()
    for name, steps in real["tensors"].items():
        assert ours["tensors"][name].keys() == steps.keys(), name
        for step, saved in steps.items():
            assert_same(saved, ours["tensors"][name][step], f"{name} at {step}")


def test_our_variance_divides_by_n_where_its_pytorch_hook_divides_by_one_less(shared):
    real, ours = (
        one["tensors"]["Net_conv1.weight"][0]["reductions"]["variance", False]
        for one in trials(shared, "pytorch", "unbiased_variance")
    )
    assert ours == pytest.approx(real * 17 / 18, rel=1e-5)
