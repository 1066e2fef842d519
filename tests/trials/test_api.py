"""smdebug's Trial and Tensor API and our additions, on a trial as it is written today and as each format wrote it."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from smdebug import modes
from smdebug.exceptions import InvalidWorker, NoMoreData, StepUnavailable, TensorUnavailable, TensorUnavailableForStep
from tensortap.core.errors import ConfigError, StoreError, TrialNotFound
from tensortap.core.format import VERSION
from tensortap.core.stores import FolderStore, open_store
from tensortap.trials import StepState, create_trial
from tests.support.recording import record_sample, weight

SAMPLES = Path(__file__).parent / "samples"
BOTH_FORMS = {"reductions": "mean,abs_max,l2_norm,histogram", "save_raw_tensor": True}


@pytest.fixture(params=["folder", "s3", *(f"format-{version}" for version in range(1, VERSION + 1))])
def trial(request, tmp_path):
    if request.param.startswith("format"):
        return create_trial(SAMPLES / request.param)
    record_sample(tmp_path, **BOTH_FORMS)
    if request.param == "folder":
        return create_trial(tmp_path)
    local, remote = FolderStore(str(tmp_path)), open_store(request.getfixturevalue("s3_bucket") + "/a run")
    for key in local.list(""):
        remote.put(key, local.read(key))
    return create_trial(remote.location + "/")


def test_steps_and_modes(trial):
    assert (trial.status, trial.workers(), trial.modes(), trial.gaps) == (
        "completed",
        ["worker_0"],
        [modes.TRAIN, modes.EVAL],
        [],
    )
    assert (trial.steps(), trial.steps(modes.TRAIN), trial.steps(modes.EVAL)) == ([*range(8)], [*range(6)], [0, 1])
    assert (trial.mode_modestep(5), trial.mode(6), trial.mode_step(6)) == ((modes.EVAL, 1), modes.TRAIN, 4)
    assert (trial.global_step(modes.TRAIN, 2), trial.step_count(modes.TRAIN)) == (3, 6)
    assert [trial.has_passed_step(step) for step in (7, 8)] == [StepState.AVAILABLE, StepState.UNAVAILABLE]


def test_names_and_collections(trial):
    assert trial.tensor_names() == ["Net_fc.weight", "gradient/Net_fc.weight", "input", "loss"]
    assert trial.tensor_names(regex=["^g", "oss"]) == ["gradient/Net_fc.weight", "loss"]
    assert trial.tensor_names(collection="weights") == ["Net_fc.weight"]
    assert trial.tensor_names(step=2) == trial.tensor_names(mode=modes.EVAL) == ["input", "loss"]
    assert trial.collections()["all"].tensor_names == set(trial.tensor_names())
    assert (trial.has_tensor("loss"), trial.has_tensor("lost"), trial.inputs(1, modes.EVAL)[0].tolist()) == (
        True,
        False,
        [3, 7],
    )


def test_values_and_statistics(trial):
    tensor = trial.tensor("Net_fc.weight")
    np.testing.assert_array_equal(tensor.value(3), weight(2), strict=True)
    np.testing.assert_array_equal(list(tensor.values(modes.TRAIN, "worker_0").values()), [weight(n) for n in range(6)])
    assert (tensor.steps(), tensor.prev_steps(4, 2), tensor.shape(0), tensor.workers(0)) == (
        [0, 1, 3, 4, 6, 7],
        [3, 4],
        (3, 4),
        ["worker_0"],
    )
    assert tensor.reduction_values(0) == pytest.approx(
        {("mean", False): 0.5, ("max", True): 6, ("l2", False): np.linalg.norm(weight(0).ravel())}
    )
    assert tensor.reduction_value(0, "min", abs=True) == 0  # not stored, so computed from the values
    assert tensor.reduction_value(0, "l1") == np.abs(weight(0)).sum()
    for found, expected in zip(tensor.histogram(0), np.histogram(weight(0), 32), strict=True):
        np.testing.assert_allclose(found, expected)
    steps, variances = tensor.series("variance", modes.TRAIN)
    np.testing.assert_allclose([steps, variances], [range(6), [weight(n).var() for n in range(6)]], rtol=1e-6)
    assert [part.tolist() for part in trial.tensor("loss").series("mean", modes.EVAL)] == [[0, 1], [11, 13]]
    assert trial.tensor("loss").value(1) == 0.5


def test_to_pandas(trial):
    frame = trial.to_pandas()
    assert list(frame.columns) == ["tensor", "kind", "worker", "mode", "step", "statistic", "value"]
    assert frame.query("tensor == 'loss' and mode == 'EVAL'")[["step", "value"]].values.tolist() == [[0, 11], [1, 13]]
    assert frame.query("kind == 'gradient' and statistic == 'mean'")["value"].tolist() == [
        -weight(n).mean() for n in range(6)
    ]
    assert len(frame) == 8 + 3 * (6 + 6 + 2)


@pytest.mark.parametrize(
    ("ask", "error", "message"),
    [
        (lambda trial: trial.tensor("net_fc.weights"), TensorUnavailable, "Did you mean 'Net_fc.weight'"),
        (lambda trial: trial.collection("gradient"), TensorUnavailable, "Did you mean 'gradients'"),
        (lambda trial: trial.tensor("input").value(3), TensorUnavailableForStep, "nearest saved: 2.*mode=modes.TRAIN"),
        (lambda trial: trial.tensor("loss").value(1), StepUnavailable, "GLOBAL step 1 was not saved"),
        (lambda trial: trial.tensor("loss").value(99), NoMoreData, "ended before GLOBAL step 99"),
        (lambda trial: trial.wait_for_steps([0, 99]), NoMoreData, "ended before"),
        (lambda trial: trial.wait_for_steps([1]), StepUnavailable, "not saved"),
        (lambda trial: trial.tensor("loss").value(0, worker="worker0"), InvalidWorker, "Did you mean 'worker_0'"),
        (lambda trial: trial.tensor("loss").series("meen"), ConfigError, "Did you mean 'mean'"),
        (lambda trial: trial.tensor("Net_fc.weight").series(), ConfigError, "Name a statistic"),
        (lambda trial: trial.tensor_names(regex="*"), ConfigError, "not a regular expression"),
    ],
)
def test_errors_say_what_to_do(tmp_path, ask, error, message):
    record_sample(tmp_path, **{"train.save_interval": 2})
    trial = create_trial(tmp_path)
    with pytest.raises(error, match=message):
        ask(trial)


def test_range_steps(tmp_path):
    record_sample(tmp_path)
    assert create_trial(tmp_path, range_steps=(2, 5)).tensor("Net_fc.weight").steps() == [3, 4]


def test_a_wrong_path_fails_at_once(tmp_path, s3_bucket):
    record_sample(tmp_path / "runs/first")
    with pytest.raises(TrialNotFound, match="It holds first"):
        create_trial(tmp_path / "runs")
    for path in (tmp_path / "nowhere", f"{s3_bucket}/nowhere"):
        with pytest.raises(TrialNotFound, match="nowhere"):
            create_trial(path)
    with pytest.raises(StoreError, match="no-such-bucket"):
        create_trial("s3://no-such-bucket/run")


def test_reading_needs_no_framework():
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'tensorflow', 'mxnet', 'safetensors', 'boto3']))\n"
        "from smdebug.trials import create_trial\n"
        "print(create_trial(sys.argv[1]).tensor('Net_fc.weight').value(0).sum())"
    )
    assert subprocess.check_output([sys.executable, "-c", script, SAMPLES / "format-1"], text=True) == "6.0\n"
