import numpy as np
import pytest

from smdebug import modes
from tests.ray.conftest import SCRIPTS


@pytest.fixture
def run(on_ray):
    return on_ray("creators", "python", SCRIPTS / "creators.py", s3=True)


def test_the_operator_is_handed_everything_before_its_setup(run):
    singles = {"model": "DistributedDataParallel", "optimizer": "SGD", "scheduler": "StepLR"}
    lists = dict.fromkeys(("models", "optimizers", "schedulers"), "list")
    shared = {**singles, **lists, "criterion": "CrossEntropyLoss"}
    assert run["handed"] == [{**shared, "batches": [4, 2]}] * 2


def test_with_a_manual_scheduler_it_trains_as_one_process_does(run):
    assert run["trained"]["train_loss"] == pytest.approx(run["expected"][1]["train_loss"], rel=1e-5)
    np.testing.assert_allclose(run["trained"]["weights"], run["expected"][1]["weights"], atol=1e-6)


def test_apex_gets_a_warning_and_tqdm_a_bar(run):
    assert "apex_args is ignored: use_fp16 uses torch.amp." in run["warnings"]
    assert "Epoch 2/2" in run.log


def test_a_rule_stops_all_workers_at_one_step_within_the_epoch(run):
    assert run["rules before"][0]["RuleEvaluationStatus"] == "InProgress"
    assert run["rules"][0]["RuleEvaluationStatus"] == "IssuesFound"
    for refusal in (run["stopped"], run["stopped again"]):
        assert refusal["types"][0] == "TrainingStopped"
    assert 8 < run["steps"][0] == run["steps"][1] < 8 + 2500


def test_the_workers_upload_every_step(run):
    trial = run.trial(run["trial"])
    assert (trial.status, trial.status_reason) == ("stopped", "Stopped by the rule non_finite.")
    assert trial.workers() == ["worker_0", "worker_1"]
    for worker in trial.workers():
        steps, _ = trial.tensor("CrossEntropyLoss_output_0").series(mode=modes.TRAIN, worker=worker)
        assert steps.tolist() == list(range(run["steps"][0]))


def test_one_worker_needs_no_process_group(run):
    assert run["alone"]["train_loss"] == pytest.approx(run["expected"][0]["train_loss"])


def test_a_trainer_that_cannot_go_on_says_why(run):
    assert "each with 3 CPU and 0 GPU; the cluster has 2 CPU" in run["too many"]["message"]
    assert "There is no validation_loader" in run["no loader"]["message"]
    assert run["no retries"]["types"][0] == "WorkerFailed"


def test_a_trainer_that_is_not_shut_down_ends_its_trial_at_exit(run):
    trial = run.trial(run["alone's trial"])
    assert (trial.status, trial.status_reason) == ("failed", "Worker 0 died in train().")
