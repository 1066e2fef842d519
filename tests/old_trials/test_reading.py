"""Trials that the real smdebug wrote, against what its own reader made of them."""

import json
import shutil
import subprocess
import sys
import types

import numpy as np
import pytest

from smdebug import modes
from smdebug.exceptions import NoMoreData, ShapeUnavailableForStep, TensorUnavailableForStep
from smdebug.trials import LocalTrial, S3Trial, create_trial
from tensortap.core.stores import FolderStore, open_store
from tensortap.trials import StepState
from tensortap.trials.reader.smdebug import snapshot
from tests.old_trials.conftest import NAMES, OF_NETWORKS, SAMPLES
from tests.support.recording import record_sample


def assert_as_smdebug_read(trial, name):
    expected = json.loads((SAMPLES / f"{name}.json").read_text())
    assert trial.workers() == expected["workers"]
    assert [[step, trial.mode(step).name, trial.mode_step(step)] for step in trial.steps()] == expected["steps"]
    assert {one: trial.tensor_names(collection=one) for one in trial.collections()} == expected["collections"]
    tensors = map(trial.tensor, trial.tensor_names())
    found = [[one.name, step, worker] for one in tensors for step in one.steps() for worker in one.workers(step)]
    assert found == [record[:3] for record in expected["records"]] != []
    for tensor_name, step, worker, shape, value, reductions in expected["records"]:
        tensor = trial.tensor(tensor_name)
        if value:
            given = tensor.value(step, worker=worker)
            assert [given.dtype.str, given.tobytes().hex(), list(given.shape)] == [*value, shape]
        else:
            with pytest.raises(TensorUnavailableForStep):
                tensor.value(step, worker=worker)
        if shape is None:
            with pytest.raises(ShapeUnavailableForStep):
                tensor.shape(step, worker=worker)
        else:
            assert tensor.shape(step, worker=worker) == tuple(shape)
        assert tensor.reduction_values(step, worker=worker) == {(op, abs): number for op, abs, number in reductions}
        for op, abs, number in reductions:
            assert tensor.reduction_value(step, op, worker=worker, abs=abs) == number


@pytest.mark.parametrize("name", NAMES)
def test_a_folder_reads_as_in_smdebug(name):
    trial = create_trial(SAMPLES / name)
    assert_as_smdebug_read(trial, name)
    assert (type(trial), trial.status) == (LocalTrial, "lost" if "killed" in name else "completed")
    assert len(trial.to_pandas())


@pytest.mark.parametrize("name", ["pytorch_workers", "pytorch_killed", "pytorch_reductions"])
def test_a_bucket_reads_as_in_smdebug(name, s3_bucket):
    local, remote = FolderStore(str(SAMPLES / name)), open_store(f"{s3_bucket}/job/debug-output")
    for key in local.list(""):
        remote.put(key, local.read(key))
    trial = create_trial(f" {remote.location}/ ")
    assert_as_smdebug_read(trial, name)
    assert (type(trial), trial.prefix_name) == (S3Trial, "job/debug-output")
    assert trial.status == ("lost" if "killed" in name else "completed")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "pytorch_everything",
            {
                "Two_Layers_input_0": ("model_input", "", ""),
                "Two_Layers_fc1.weight": ("weight", "fc1", "Linear"),
                "relu_output_0": ("layer_output", "relu", "ReLU"),
                "gradient/Two_Layers_fc2.bias": ("gradient", "fc2", "Linear"),
                "CrossEntropyLoss_input_1": ("label", "", "CrossEntropyLoss"),
                "CrossEntropyLoss_output_0": ("loss", "", "CrossEntropyLoss"),
                "scalar/accuracy": ("scalar", "", ""),
            },
        ),
        ("pytorch_dead", {"Sequential_0.bias": ("bias", "0", ""), "1_output_0": ("layer_output", "1", "ReLU")}),
    ],
)
def test_kinds_layers_and_order_are_told_from_the_names(name, expected):
    infos = [create_trial(SAMPLES / name).tensor(tensor).info for tensor in expected]
    assert {info.name: (info.kind.value, info.layer, info.layer_type) for info in infos} == expected
    assert infos == sorted(infos, key=lambda info: info.order)


@pytest.mark.parametrize("name", OF_NETWORKS)
def test_each_gradient_knows_its_parameter(name):
    trial = create_trial(SAMPLES / name)
    infos = [trial.tensor(one).info for one in trial.tensor_names()]
    parameters = {info.name for info in infos if info.kind.value in ("weight", "bias")}
    assert len(parameters) in (2, 4)
    assert {info.parameter for info in infos if info.kind.value == "gradient"} in (parameters, set())


def test_statistics_of_values_are_elementwise():
    tensor = create_trial(SAMPLES / "pytorch_everything").tensor("Two_Layers_fc1.weight")
    values = tensor.values(modes.TRAIN)
    steps, norms = tensor.series("l2", modes.TRAIN)
    assert steps.tolist() == list(values) == [0, 2, 4]
    np.testing.assert_allclose(norms, [np.sqrt(np.square(one).sum()) for one in values.values()], rtol=1e-6)
    assert tensor.histogram(0)[0].tolist() == np.histogram(values[0], 32)[0].tolist()


def test_a_statistic_that_was_not_saved_is_refused_by_name():
    tensor = create_trial(SAMPLES / "pytorch_reductions").tensor("relu_output_0")
    assert tensor.statistics == ("mean", "std", "l2", "abs_max")
    with pytest.raises(TensorUnavailableForStep, match=r"without its min\. It has mean, std, l2, abs_max") as caught:
        tensor.reduction_value(0, "min")
    assert (caught.value.tname, caught.value.has_reductions) == ("relu_output_0", True)


def test_collections_have_their_settings():
    collection = create_trial(SAMPLES / "pytorch_reductions").collection("relus")
    form = collection.reduction_config
    assert (form.reductions, form.abs_reductions, form.norms) == (["mean", "std"], ["max"], ["l2"])
    assert (collection.include_regex, collection.save_config.get_save_config(modes.EVAL).save_interval) == (
        ("relu_output",),
        1,
    )


def test_nothing_waits_for_a_killed_job():
    trial = create_trial(SAMPLES / "pytorch_killed")
    assert [gap.what for gap in trial.gaps] == ["The last step"]
    with pytest.raises(NoMoreData) as caught:
        trial.wait_for_steps([3])
    assert caught.value.last_step == 2


def test_a_running_job_is_followed_until_it_falls_silent(copy_of, monkeypatch, tmp_path):
    folder = copy_of("pytorch_workers")
    last_written = create_trial(folder)._index.read(lambda view: view.last_sign_of_life())
    clock = types.SimpleNamespace(time=lambda: last_written + 10)
    monkeypatch.setattr(snapshot, "time", clock)
    monkeypatch.setattr(snapshot, "_MOST_PATIENCE_SECONDS", 3600)
    late = folder / "index/000000000/000000000002_worker_1.json"
    late.rename(tmp_path / "late")
    (folder / "training_job_end.ts").unlink()
    trial = create_trial(folder)
    assert (trial.status, trial.steps(), trial.steps(show_incomplete_steps=True)) == ("running", [0, 1], [0, 1, 2])
    assert (trial.has_passed_step(2), trial.gaps) == (StepState.NOT_YET_AVAILABLE, [])
    (tmp_path / "late").rename(late)
    trial.wait_for_steps([2], timeout=10)
    clock.time = lambda: last_written + 100
    assert trial.status == "lost"


def test_a_worker_may_be_one_of_tensorflows_devices(copy_of):
    folder, device = copy_of("pytorch_workers"), "/replica:0/task:0/device:GPU:1"
    expected = create_trial(folder).tensor("Two_Layers_fc1.weight").value(2, worker="worker_1")
    for path in [*folder.glob("index/*/*worker_1*"), *folder.glob("collections/*/worker_1*")]:
        path.rename(path.with_name(path.name.replace("worker_1", "_replica-0_task-0_device-GPU-1")))
    trial = create_trial(folder)
    assert trial.workers() == [device, "worker_0"]
    np.testing.assert_array_equal(trial.tensor("Two_Layers_fc1.weight").value(2, worker=device), expected)


def test_a_job_killed_before_it_wrote_its_collections_or_any_step(copy_of):
    shutil.rmtree((folder := copy_of("pytorch_killed")) / "collections")
    assert create_trial(folder).tensor_names(collection="losses") == ["CrossEntropyLoss_output_0"]
    shutil.rmtree((folder := copy_of("pytorch_dead")) / "index")
    assert [(gap.what, gap.reason) for gap in create_trial(folder).gaps] == [
        ("Nothing captured", "smdebug saved no step.")
    ]


def test_a_folder_that_we_have_since_written_to_has_both_runs(copy_of):
    record_sample(folder := copy_of("pytorch_workers"))
    assert (create_trial(folder).attempts, create_trial(folder).has_tensor("loss")) == (2, True)
    assert_as_smdebug_read(create_trial(folder, attempt=0), "pytorch_workers")


def test_only_what_is_asked_for_is_read(monkeypatch):
    read, keys = FolderStore.read, []
    monkeypatch.setattr(FolderStore, "read", lambda store, key, *span: keys.append(key) or read(store, key, *span))
    trial = create_trial(SAMPLES / "pytorch_everything", range_steps=(2, 4))
    assert trial.steps() == [2, 3]
    assert trial.tensor("fc1_output_0").value(3).shape == (4, 4)
    assert [sum(key.startswith(folder) for key in keys) for folder in ("index", "events")] == [2, 2]


def test_reading_needs_neither_protobuf_nor_a_framework():
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['google', 'torch', 'tensorflow', 'tensorboard']))\n"
        "from smdebug.trials import create_trial\n"
        "print(create_trial(sys.argv[1]).tensor('scalar/accuracy').values().popitem()[1])"
    )
    output = subprocess.check_output([sys.executable, "-c", script, SAMPLES / "pytorch_everything"], text=True)
    assert output == "[0.75]\n"
