"""smdebug's XGBoost hook, beside the real one, and the trials that the real one writes."""

import numpy as np
import pytest

from tensortap.trials import create_trial
from tests.boosting.running import SCRIPTS, seen_in
from tests.support import CACHE, REPOSITORY, missing
from tests.support.offline import SOURCE, run_offline
from tests.support.once import once

#: These are ours alone.
SHAPE = {"trees/depth", "trees/leaves"}


def run_in_peer(folder, is_real):
    """Both run with the peer's XGBoost, so that they train the same trees."""
    peer = CACHE / "peer"
    if not (peer / ".installed").exists():
        missing("The real smdebug is not installed. `make peer` installs it.")
    path = str(SCRIPTS / "for_smdebug") if is_real else f"{SOURCE}:{REPOSITORY / 'compat'}"
    variables = {"PYTHONPATH": path, "SMDEBUG_TRAINING_END_DELAY_REFRESH": "0"}
    return run_offline(peer / "bin" / "python", SCRIPTS / "hooked.py", cwd=folder, **variables)


@pytest.fixture
def real(tmp_path_factory):
    return once(tmp_path_factory, "xgboost-hook-real", lambda folder: run_in_peer(folder, True))


@pytest.fixture
def ours(tmp_path_factory):
    return once(tmp_path_factory, "xgboost-hook", lambda folder: run_in_peer(folder, False))


def assert_same(values, expected):
    assert list(values) == list(expected)
    for step, value in values.items():
        assert (value.shape, value.dtype.kind) == (expected[step].shape, expected[step].dtype.kind)
        if value.dtype.kind == "f":
            np.testing.assert_allclose(value, expected[step], rtol=1e-6)
        else:
            np.testing.assert_array_equal(value, expected[step])


@pytest.mark.parametrize("hook", ["defaults", "json", "everything"])
def test_the_hook_saves_what_the_real_one_does(real, ours, hook):
    expected = seen_in(real)[hook]
    found = seen_in(ours)[hook]
    assert set(found["values"]) - SHAPE == set(expected["values"]) != set()
    assert {name: set(names) - SHAPE for name, names in found["members"].items()} == {
        name: set(names) for name, names in expected["members"].items()
    }
    for name, values in expected["values"].items():
        if not name.startswith("full_shap/"):
            assert_same(found["values"][name], values)


def test_full_shap_has_one_feature_where_the_real_one_repeats_the_matrix(real, ours):
    for feature in range(4):
        name = f"full_shap/f{feature}"
        columns = {step: matrix[:, feature] for step, matrix in seen_in(real)["everything"]["values"][name].items()}
        values = seen_in(ours)["everything"]["values"][name]
        assert_same(values, columns)
        np.testing.assert_array_equal(values[21], seen_in(ours)["shap"][:, feature])


def test_the_real_hooks_trial_reads_as_in_smdebug(real):
    trial = create_trial(real.folder / "everything")
    expected = seen_in(real)["everything"]["values"]
    assert trial.tensor_names() == sorted(expected)
    for name, values in expected.items():
        assert_same(trial.tensor(name).values(), values)
