"""`tensortap export --tensorboard`, read back by TensorBoard."""

import time

import numpy as np
import pytest

from smdebug import modes
from tensortap.core.eventfiles import board
from tensortap.core.format.keys import new_token
from tensortap.core.stores import open_store
from tensortap.trials import create_trial
from tensortap.trials.export.tensorboard import export_tensorboard
from tests.old_trials.conftest import SAMPLES
from tests.support.cli import tensortap, tensortap_json
from tests.support.recording import Recording, record_sample, weight
from tests.tensorboard_files.reading import assert_histogram, download, points, read_back

AWKWARD = {
    "nan": np.full(3, np.nan),
    "partly": np.array([1, np.inf, 3, np.nan]),
    "constant": np.full(5, 2.0),
    "empty": np.empty(0),
    "flags": np.array([True, False]),
    "loss/huge": 1e300,
    "loss/nan": float("nan"),
    "loss/each \N{SNOWMAN}": np.array([1.0, 2.0]),
}


def export(trial, folder):
    return export_tensorboard(create_trial(trial), open_store(folder))


@pytest.fixture(scope="module")
def shown(tmp_path_factory):
    trials, boards = tmp_path_factory.mktemp("trials"), tmp_path_factory.mktemp("boards")
    record_sample(trials / "values")
    record_sample(trials / "statistics", reductions="l2")
    recording = Recording(trials / "awkward")
    recording.step(AWKWARD)
    recording.step({"loss/huge": 1.0}, modes.GLOBAL)
    recording.close()
    token = new_token()
    for rank in (0, 1):
        recording = Recording(trials / "ranks", rank, 2, token, include_workers="all")
        recording.step({"loss": float(rank)})
        recording.close()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(board, "_FILE_BYTES", 1)
        export(trials / "values", boards / "statistics")  # many files, for the next export to replace
        export(trials / "values", boards / "many files")
    for trial in (*trials.iterdir(), SAMPLES / "tensorflow_fit", SAMPLES / "pytorch_reductions"):
        export(trial, boards / trial.name)
    return read_back(boards)


@pytest.mark.parametrize("name", ["values", "many files"])
def test_scalars_and_histograms_are_by_mode_and_global_step(shown, name):
    train, evaluation = shown[name]["TRAIN"], shown[name]["EVAL"]
    assert set(train) == {"loss", "all/Net_fc.weight", "all/gradient/Net_fc.weight"}
    assert points(train["loss"]) == pytest.approx({step: 1 / n for n, step in enumerate([0, 1, 3, 4, 6, 7], 1)})
    assert points(evaluation["loss"]) == {2: 11, 5: 13}
    assert len(train["all/Net_fc.weight"]) == 6
    for step, (_, histogram, when) in enumerate(train["all/Net_fc.weight"]):
        assert_histogram(histogram, weight(step))
        assert time.time() - 3600 < when < time.time()


def test_statistics_are_scalars_and_an_earlier_export_is_replaced(shown):
    train = shown["statistics"]["TRAIN"]
    assert set(train) == {"loss", "l2/Net_fc.weight", "l2/gradient/Net_fc.weight"}
    assert [row[1] for row in train["l2/Net_fc.weight"]] == pytest.approx([np.linalg.norm(weight(n)) for n in range(6)])


def test_awkward_tensors(shown):
    first = {tag: rows[0][1] for tag, rows in shown["awkward"]["TRAIN"].items()}
    assert not {"all/nan", "all/empty"} & first.keys()
    assert [first["all/partly"][key] for key in ("min", "max", "num")] == [1, 3, 2]
    assert np.isfinite(first["all/partly"]["sum_squares"])
    assert (first["all/constant"]["bucket_limit"], first["all/constant"]["bucket"]) == ([2], [5])
    assert_histogram(first["all/flags"], [1, 0])
    assert (first["loss/huge"], np.isnan(first["loss/nan"]), first["loss/each \N{SNOWMAN}"]) == (np.inf, True, 1.5)
    assert {tag: points(rows) for tag, rows in shown["awkward"]["GLOBAL"].items()} == {"loss/huge": {1: 1}}


def test_each_worker_is_a_run(shown):
    assert {run: points(tags["loss"]) for run, tags in shown["ranks"].items()} == {
        "TRAIN": {0: 0},
        "TRAIN/worker_1": {0: 1},
    }


def test_trials_of_smdebugs(shown):
    trial, train = create_trial(SAMPLES / "tensorflow_fit"), shown["tensorflow_fit"]["TRAIN"]
    step = trial.steps(modes.TRAIN)[0]
    assert points(train["loss"])[step] == pytest.approx(trial.tensor("loss").value(step).item())
    (kernel,) = trial.tensor_names(collection="weights", regex="dense/kernel")
    assert_histogram(points(train[f"weights/{kernel}"])[step], trial.tensor(kernel).value(step))
    norms = create_trial(SAMPLES / "pytorch_reductions").tensor("relu_output_0").series("l2")[1]
    assert [row[1] for row in shown["pytorch_reductions"]["TRAIN"]["l2/relu_output_0"]] == norms.tolist()


def test_the_command(workspace, s3_bucket):
    record_sample("run", reductions="l2")
    assert "Name the format" in tensortap("export", "run", code=2).stderr
    said = tensortap("export", "run", "--tensorboard").stdout
    assert "No histogram of 3 tensors" in said
    assert said.endswith(f"tensorboard --logdir {workspace}/run-tensorboard\n")
    facts = tensortap_json("export", "run", "--tensorboard", f"{s3_bucket}/board")
    assert (facts["path"], facts["histograms"], len(facts["scalars"])) == (f"{s3_bucket}/board", [], 4)
    download(facts["path"], workspace / "downloaded")
    shown = read_back(workspace)
    assert shown["downloaded"] == shown["run-tensorboard"] != {}
