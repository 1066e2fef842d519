"""Scripts that use Ray's own APIs, under `tensortap run`."""

import json

import numpy as np
import pytest

from smdebug import modes
from tests.ray.conftest import SCRIPTS
from tests.ray.scripts.parts import single_process
from tests.support import REPOSITORY


@pytest.fixture
def ray_train(on_ray, tmp_path):
    every_step = {"save_interval": 1, "include_workers": "all"}
    document = {"HookParameters": every_step, "CollectionConfigurations": [{"CollectionName": "gradients"}]}
    (config := tmp_path / "config.json").write_text(json.dumps(document))
    return on_ray("train", "tensortap", "run", "--config", config, "--out", "trial", SCRIPTS / "ray_train.py")


@pytest.fixture
def cluster(on_ray):
    example = REPOSITORY / "examples" / "ray_digits" / "train.py"
    return on_ray("cluster", "python", SCRIPTS / "cluster.py", example)


def test_ray_train_is_recorded_to_its_last_step_in_every_worker(ray_train):
    trial, expected = ray_train.trial("trial"), single_process(2)
    assert (trial.status, trial.workers(), trial.gaps) == ("completed", ["worker_0", "worker_1"], [])
    for worker in trial.workers():
        found = [trial.tensor("gradient/Net_fc1.weight").value(step, modes.TRAIN, worker) for step in range(8)]
        np.testing.assert_allclose(found, expected[0]["gradients"] + expected[1]["gradients"], atol=1e-6)
    np.testing.assert_allclose(ray_train["weights"], expected[1]["weights"], atol=1e-6)


def test_a_failed_try_of_ray_train_keeps_its_steps_and_its_error(ray_train):
    trial = ray_train.trial("trial", attempt=0)
    assert (trial.status, trial.status_reason, trial.gaps) == ("failed", "ValueError: the first try", [])
    assert trial.tensor("gradient/Net_fc1.weight").workers(3, modes.TRAIN) == ["worker_0", "worker_1"]


def test_on_a_running_cluster_a_task_a_killed_actor_and_a_tune_trial_keep_every_step(cluster):
    trial = cluster.trial("others")
    loss = trial.tensor("mse_loss_output_0")
    assert sorted(len(loss.series(mode=modes.TRAIN, worker=worker)[0]) for worker in trial.workers()) == [11, 12, 13]


def test_a_torch_trainer_records_into_the_trial_of_tensortap_run(cluster):
    trial = cluster.trial("example")
    assert (trial.status, trial.workers(), trial.step_count(modes.TRAIN)) == ("completed", ["worker_0", "worker_1"], 90)
    assert [gap.what for gap in trial.gaps] == []
    assert "tensors from worker_0 and worker_1" in cluster.log
    assert not (cluster.folder / "trials-out").exists()
