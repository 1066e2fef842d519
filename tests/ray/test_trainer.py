"""TorchTrainer on real Ray with two workers, against the same training in one plain process."""

import numpy as np
import pytest

from smdebug import modes
from tests.ray.conftest import SCRIPTS


@pytest.fixture
def run(on_ray):
    return on_ray("recovery", "python", SCRIPTS / "recovery.py")


def assert_as_expected(epoch, expected):
    assert epoch["train"]["train_loss"] == pytest.approx(expected["train_loss"], rel=1e-5)
    assert epoch["validate"]["val_loss"] == pytest.approx(expected["val_loss"], rel=1e-5)
    assert epoch["validate"]["val_accuracy"] == pytest.approx(expected["val_accuracy"])
    assert (epoch["train"]["num_samples"], epoch["validate"]["num_samples"]) == (32, 13)
    np.testing.assert_allclose(epoch["weights"], expected["weights"], atol=1e-6)


@pytest.mark.parametrize("number", range(4), ids=["first", "second", "with a killed worker", "after an exception"])
def test_an_epoch_equals_that_of_one_process(run, number):
    assert_as_expected(run["epochs"][number], run["expected"][number])
    assert run["epochs"][number]["train"]["epoch"] == number + 1


def test_metrics_are_averaged_over_workers_unless_asked_not_to(run):
    assert run["wrapped"] == ["DistributedDataParallel"] * 2
    assert run["epochs"][0]["train"]["rank"] == 0.5
    assert [(each["rank"], each["batch_count"], each["num_samples"]) for each in run["each"]] == [
        (0, 3, 12),
        (1, 3, 12),
    ]


def test_timers_are_reported_only_with_profile(run):
    first, second = run["epochs"][:2]
    assert set(first["train"]["profile"]) == {f"mean_{n}_s" for n in ("fwd", "grad", "apply", "mine", "train_epoch")}
    assert set(first["validate"]["profile"]) == {"mean_eval_fwd_s", "mean_validate_s"}
    assert "profile" not in second["train"]


def test_a_batch_knows_where_it_is(run):
    notes = run["notes"][1]
    assert [(n["epoch_idx"], n["batch_idx"], n["global_step"]) for n in notes] == [
        (s // 4, s % 4, s) for s in range(16)
    ]
    assert [note["num_epochs"] for note in notes[::4]] == [4, 2, 3, 4]


def test_recovery_keeps_the_own_state_and_random_numbers_of_each_worker(run):
    assert [[note["drawn"] for note in notes] for notes in run["notes"]] == run["draws"]
    assert "Worker 1 died in train(). Starting all workers again from their last state: retry 1 of 3." in run.log


def test_an_error_in_one_worker_is_raised_while_the_other_waits_for_it(run):
    assert "ValueError" in run["raised"]["types"]
    assert "a bad batch" in run["raised"]["message"]


def test_a_checkpoint_holds_the_optimizer_the_scheduler_and_the_epoch(run):
    assert_as_expected(run["resumed"], run["expected"][1])
    assert run["resumed"]["train"]["epoch"] == 2
    assert "0 models, and the operator 1" in run["foreign state"]["message"]


def test_after_shutdown_only_the_state_can_be_read(run):
    assert "has been shut down" in run["after shutdown"]["message"]
    assert run["last epoch"] == 3


@pytest.mark.parametrize("worker", ["worker_0", "worker_1"])
@pytest.mark.parametrize(("attempt", "epoch"), [(1, 2), (2, 3)])
def test_every_worker_records_the_gradients_of_the_whole_batch(run, worker, attempt, epoch):
    gradient = run.trial(run["trial"], attempt).tensor("gradient/Net_fc1.weight")
    found = [gradient.value(step, modes.TRAIN, worker) for step in range(4)]
    np.testing.assert_allclose(found, run["expected"][epoch]["gradients"], atol=1e-6)


def test_each_set_of_workers_is_an_attempt_that_says_how_it_ended(run):
    trials = [run.trial(run["trial"], attempt) for attempt in range(3)]
    assert [(trial.status, trial.status_reason) for trial in trials] == [
        ("failed", "Worker 1 died in train()."),
        ("failed", "ValueError: a bad batch"),
        ("completed", ""),
    ]
    assert trials[2].steps(modes.TRAIN) == list(range(11))
    assert trials[2].gaps == []
    assert [trial.metadata.get("global_step") for trial in trials] == [None, 8, 12]
