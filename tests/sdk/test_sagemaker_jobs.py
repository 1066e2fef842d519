"""Requests to SageMaker, played on the Docker engine as the platform would carry them out."""

from __future__ import annotations

import json

import numpy as np
import pytest

from tensortap.core.modes import ModeKeys
from tensortap.sdk import CollectionConfig, DebuggerHookConfig, Estimator, JobFailed, PyTorch, Rule, rule_configs
from tests.support import wait_for
from tests.support.cli import write_script
from tests.support.images import built_image, image_without_tensortap
from tests.support.jobs import AWKWARD, DDP_SCRIPT, PATIENT, TORCHRUN, archive, trial_of
from tests.support.platform import REGISTRY, ROLE

pytestmark = pytest.mark.docker
TRAIN = """
    import json, os, sys, torch

    channel = os.environ["SM_CHANNEL_TRAIN"]
    x = torch.tensor(json.load(open(channel + "/x.json")))
    model = torch.nn.Linear(2, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(5):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x), torch.ones(2, 1)).backward()
        optimizer.step()
    report = {"argv": sys.argv[1:], "channels": os.environ["SM_CHANNELS"], "boto3": "boto3" in sys.modules}
    json.dump(report, open(os.environ["SM_MODEL_DIR"] + "/report.json", "w"))
    print("trained")
"""


@pytest.fixture
def make(workspace, platform, s3_bucket):
    """By default in an image that has no tensortap."""
    platform.image = image_without_tensortap()
    usual = {"image_uri": f"{REGISTRY}/mine:1", "role": ROLE, "instance_type": "ml.m5.xlarge", "output_path": s3_bucket}
    return lambda script, **options: PyTorch(script, **usual, **options)


@pytest.mark.parametrize("ours", [True, False], ids=["our image with train", "an image without tensortap"])
def test_the_trial_on_s3_holds_what_the_script_computed(make, platform, capfd, ours) -> None:
    if ours:
        platform.image, platform.plain_train = built_image("pytorch"), True
    x = np.array([[1.0, 2.0], [3.0, -1.0]])
    write_script("data/x.json", json.dumps(x.tolist()))
    hook = DebuggerHookConfig(None, None, {"save_interval": 2}, [CollectionConfig("gradients")])
    given = {f"h{number}": text for number, text in enumerate(AWKWARD)}
    options = {"hyperparameters": given, "arguments": ["data", "--flag"], "debugger_hook_config": hook}
    estimator = make(write_script("train.py", TRAIN), **options)
    estimator.fit({"train": "data"})

    argv = ["data", "--flag", *(part for name, text in given.items() for part in (f"--{name}", text))]
    report = json.loads(archive(estimator.model_data)["report.json"])
    assert report == {"argv": argv, "channels": '["train"]', "boto3": False}
    assert "trained\n" in capfd.readouterr().out
    trial, weight = trial_of(Estimator.attach(estimator.latest_training_job.name)), np.zeros(2)
    saved = trial.tensor("gradient/Linear_weight").values(ModeKeys.TRAIN)
    assert (trial.status, list(saved)) == ("completed", [0, 2, 4])
    for step in range(5):
        gradient = x.T @ (x @ weight - 1)
        np.testing.assert_allclose(saved.get(step, [gradient])[0], gradient, rtol=1e-4, atol=1e-6)
        weight -= 0.1 * gradient


def test_a_failure_has_more_of_its_traceback_than_sagemaker_keeps(make) -> None:
    calls = "".join(f"def step_{n}():\n    step_{n + 1}()\n" for n in range(30))
    bars = "import sys\nfor _ in range(100_000): sys.stderr.write('\\r' + '#' * 99)\n"
    estimator = make(write_script("train.py", f"{bars}{calls}def step_30():\n    raise ValueError('x')\nstep_0()"))
    with pytest.raises(JobFailed, match=r"(?s)Traceback.*in step_0.*in step_30.*ValueError: x"):
        estimator.fit(logs=False)
    reason = estimator.latest_training_job.describe()["FailureReason"]
    assert reason.startswith("AlgorithmError: train.py exited with code 1. ValueError: x\n")
    assert "in step_30" not in reason


def test_a_stopped_spot_job_resumes_from_its_checkpoint(make, platform, s3_bucket) -> None:
    """The second job finds the checkpoint, and is then killed."""
    resume = "\n    import os\n    if os.listdir('/ckpt'): os.kill(os.getpid(), 9)"
    script = write_script("train.py", resume + PATIENT.replace("SM_MODEL_DIR", "SM_CHECKPOINT_DIR"))
    checkpoints = {"checkpoint_s3_uri": f"{s3_bucket}/checkpoints", "checkpoint_local_path": "/ckpt"}
    estimator = make(script, use_spot_instances=True, max_run=100, max_wait=200, **checkpoints)
    estimator.fit(wait=False)
    job = estimator.latest_training_job
    wait_for(lambda: "ready" in platform.logged(job.name), "the script")
    job.stop()
    job.wait(logs=False)
    assert (job.describe()["TrainingJobStatus"], trial_of(estimator).status) == ("Stopped", "stopped")
    with pytest.raises(JobFailed, match="killed by SIGKILL"):
        estimator.fit(logs=False)
    assert trial_of(estimator).status == "failed"


@pytest.mark.parametrize("may_stop", [True, False], ids=["role may stop jobs", "role may not"])
def test_a_rule_stops_the_job_with_no_launcher_waiting(make, platform, may_stop) -> None:
    platform.faults["StopTrainingJob"] = [] if may_stop else ["AccessDeniedException"]
    checks = write_script("checks.py", "import os\ndef now(trial): return os.path.exists('ready') and 'Enough.'")
    script = write_script("train.py", PATIENT.replace('print("ready", flush=True)', "open('ready', 'w')"))
    estimator = make(script, rules=[Rule.custom("now", source=checks, actions=rule_configs.StopTraining())])
    estimator.fit(wait=False)
    name = estimator.latest_training_job.name
    wait_for(lambda: platform.jobs[name].state["TrainingJobStatus"] not in ("InProgress", "Stopping"), "the end")
    assert platform.jobs[name].state["TrainingJobStatus"] == ("Stopped" if may_stop else "Completed")

    described = Estimator.attach(name).latest_training_job.describe()
    assert (described["TrainingJobStatus"], described["StopReason"]) == ("Stopped", "Stopped by the rule now.")
    (rule,) = described["DebugRuleEvaluationStatuses"]
    assert (rule["RuleEvaluationStatus"], rule["StatusDetails"]) == ("IssuesFound", "Enough.")
    assert (trial_of(estimator).status, archive(estimator.model_data)) == ("stopped", {"checkpoint": b"saved"})


def test_of_two_hosts_the_one_to_blame_gives_the_failure_reason(make) -> None:
    estimator = make(DDP_SCRIPT, instance_count=2, distribution=TORCHRUN, hyperparameters={"fault": "raise"})
    with pytest.raises(JobFailed, match=r"(?s)in load_batch.*ValueError: x"):
        estimator.fit(logs=False)
    reason = estimator.latest_training_job.describe()["FailureReason"]
    assert reason.startswith("AlgorithmError: ddp_script.py (algo-2, rank 1) exited with code 1. ValueError: x")
    trial = trial_of(estimator)
    assert (trial.status, trial.workers(), trial.step_count(ModeKeys.TRAIN)) == ("failed", ["worker_0", "worker_1"], 3)
