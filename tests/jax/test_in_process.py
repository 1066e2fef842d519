"""`record()` around JAX, the example, and Keras on JAX, which its own adapter records."""

import json
import re

import pytest

from smdebug import modes
from tensortap.trials import create_trial, diagnose
from tests.frameworks.running import SCRIPTS, run
from tests.support import REPOSITORY


def test_record_sees_a_step_that_was_jitted_before_it_and_keras_is_recorded_once(tmp_path):
    found = json.loads(run("tensorflow", SCRIPTS / "jax_in_process.py", cwd=tmp_path).stdout)
    for returned, recorded in (found["first"], found["second"]):
        assert recorded == returned
    assert found["undone"]
    assert found["keras"] == [4, 2]
    assert found["keras_weights"] == ["Sequential_only.kernel"]


def test_a_jax_with_other_private_parts_gives_one_warning_and_trains_as_before(tmp_path):
    result = run("jax", SCRIPTS / "jax_changed.py", cwd=tmp_path)
    found = json.loads(result.stdout)
    said = dict(re.findall(r"^=== (\w+)\n((?:[^=].*\n)*)", result.stderr, re.MULTILINE))
    assert all(one["same"] for one in found.values())
    assert found["later"]["steps"] == 4
    for name in ("argument", "result", "name"):
        assert found[name]["steps"] == 0
        assert "tensortap failed with" in found[name]["gaps"]
        assert said[name].count("Training goes on.") == 1
    assert "jax.vjp" in found["vjp"]["gaps"]


def test_the_example_is_recorded_and_found_healthy(tmp_path):
    (tmp_path / "config.json").write_text('{"LocalPath": "trial"}')
    script = REPOSITORY / "examples" / "jax_digits" / "train.py"
    result = run("jax", script, "--epochs", 3, cwd=tmp_path, TENSORTAP_CONFIG="config.json", JAX_PLATFORMS="cpu")
    printed = [float(line.split()[4].rstrip(",")) for line in result.stdout.splitlines()]
    trial = create_trial(tmp_path / "trial")
    loss = trial.tensor("loss_output_0")
    assert loss.steps(modes.TRAIN) == list(range(90))
    assert loss.series(mode=modes.EVAL)[1] == pytest.approx(printed, abs=1e-3)
    assert trial.tensor_names(collection="weights") == ["fc1.kernel", "fc2.kernel"]
    assert [finding.rule for finding in diagnose(trial).findings if finding.is_problem] == []
