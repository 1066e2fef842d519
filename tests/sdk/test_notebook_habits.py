"""What notebooks for SageMaker ask of an estimator, for a job on this machine."""

from __future__ import annotations

import json
import subprocess
import threading
from pathlib import Path

import pytest

from tensortap.core.errors import TensorUnavailable
from tensortap.core.modes import ModeKeys
from tensortap.sdk import JobFailed, PyTorch, TrainingInput, get_execution_role
from tensortap.trials import create_trial
from tests.support.cli import write_script
from tests.support.jobs import archive

TRAIN = """
    import logging, os, sys, time
    logging.basicConfig(level=logging.INFO)
    while not os.path.exists(os.environ["SM_CHANNEL_TRAIN"] + "/go"):
        time.sleep(0.05)
    import torch

    open(os.environ["SM_MODEL_DIR"] + "/channels.json", "w").write(os.environ["SM_INPUT_DATA_CONFIG"])
    assert sys.stdout is sys.__stdout__
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(4):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(torch.ones(3, 2)), torch.zeros(3, 1)).backward()
        optimizer.step()
        print("score:", step / 4, "of 1")
        logging.info("rate=%s", 10.0 ** -step)
    print("score: unknown")
"""
METRICS = [
    {"Name": "score", "Regex": r"score: (\S+)"},
    {"Name": "rate", "Regex": r"rate=(\S+)"},
    {"Name": "absent", "Regex": r"absent=(\S+)"},
]


def test_a_job_is_followed_as_on_sagemaker(estimator_for, capfd) -> None:
    Path("data").mkdir()
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    subprocess.run(["git", "init", "--quiet"], check=True)
    subprocess.run(["git", *identity, "commit", "--quiet", "--allow-empty", "-m", "test"], check=True)
    estimator = estimator_for(TRAIN, metric_definitions=METRICS, git_config=None, script_mode=True, train_max_run=500)
    estimator.fit({"train": TrainingInput("data", content_type="text/csv")}, wait=False)
    client = estimator.sagemaker_session.sagemaker_client
    name = estimator.latest_training_job.name
    assert client.describe_training_job(TrainingJobName=name)["SecondaryStatus"] == "Training"

    path = estimator.latest_job_debugger_artifacts_path()
    with pytest.raises(TensorUnavailable, match="yet"):
        create_trial(path, timeout=0.2).tensor("MSELoss_output_0")
    trial = create_trial(path)
    threading.Timer(0.5, Path("data/go").touch).start()
    assert trial.tensor("gradient/Linear_weight").steps(ModeKeys.TRAIN)[0] == 0

    estimator.logs()
    assert f"See the trial with: tensortap show {path}" in capfd.readouterr().err
    description = client.describe_training_job(TrainingJobName=name)
    assert [one["Status"] for one in description["SecondaryStatusTransitions"]] == ["Training", "Completed"]
    assert f"{description['DebugHookConfig']['S3OutputPath']}/{name}/debug-output" == path
    final = {metric["MetricName"]: metric["Value"] for metric in description["FinalMetricDataList"]}
    assert final == {"score": 0.75, "rate": 0.001}
    assert subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip() in json.dumps(trial.metadata)
    assert trial.tensor_names(collection="metrics") == ["scalar/rate", "scalar/score"]
    scores = trial.tensor("scalar/score").values(ModeKeys.TRAIN)
    assert {step: value.item() for step, value in scores.items()} == {0: 0, 1: 0.25, 2: 0.5, 3: 0.75}
    assert json.loads(archive(estimator.model_data)["channels.json"])["train"]["ContentType"] == "text/csv"


def test_a_failed_job_has_a_verdict_too(workspace, capfd) -> None:
    estimator = PyTorch(write_script("train.py", "raise ValueError('no data')"))
    with pytest.raises(JobFailed):
        estimator.fit(logs=False)
    assert "tensortap: ERROR" in capfd.readouterr().err
    assert estimator.latest_training_job.describe()["SecondaryStatus"] == "Failed"


def test_with_no_aws_account_there_is_no_role_and_no_error(monkeypatch, capfd) -> None:
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    assert get_execution_role() is None
    assert "only a job on SageMaker needs" in capfd.readouterr().err
