"""Jobs under torchrun: on two containers of one network, and on one host."""

from __future__ import annotations

import pytest

from tensortap.core.modes import ModeKeys
from tensortap.sdk import DebuggerHookConfig, JobFailed, PyTorch, Rule, rule_configs
from tests.support.cli import write_script
from tests.support.images import built_image, containers_of, image_without_tensortap
from tests.support.jobs import AWKWARD, DDP_SCRIPT, PATIENT, TORCHRUN, archive, leftovers, reports_of_ranks, trial_of

pytestmark = pytest.mark.usefixtures("workspace")
TWO_WORKERS = {"torch_distributed": {"enabled": True, "processes_per_host": 2}}
BOTH_WORKERS = """
    def both(trial):
        return len(trial.workers()) == 2 and all(len(trial.tensor("mse_loss_output_0").workers(s)) == 2 for s in [5])
"""


def two_hosts(image: str, **options) -> PyTorch:
    return PyTorch(DDP_SCRIPT, image_uri=image, instance_count=2, distribution=TORCHRUN, max_run=150, **options)


def check_losses(estimator) -> None:
    trial, reports = trial_of(estimator), reports_of_ranks(estimator.model_data)
    assert trial.workers() == ["worker_0", "worker_1"]
    assert reports[0]["losses"] != reports[1]["losses"]
    for worker, report in zip(trial.workers(), reports, strict=True):
        _, losses = trial.tensor("mse_loss_output_0").series("value", ModeKeys.TRAIN, worker=worker)
        assert losses.tolist() == report["losses"]


@pytest.mark.docker
def test_two_hosts_form_one_trial_on_s3(workspace, s3_bucket, capfd) -> None:
    arguments = ["--n", *AWKWARD, "--", "--r"]
    rules = [Rule.sagemaker(rule_configs.exploding_tensor())]
    estimator = two_hosts(image_without_tensortap(), output_path=s3_bucket, arguments=arguments, rules=rules)
    estimator.fit({"data": write_script("data.txt", "")})

    check_losses(estimator)
    job, log = estimator.latest_training_job, capfd.readouterr().out
    reports = reports_of_ranks(estimator.model_data)
    assert [(report["host"], report["argv"]) for report in reports] == [("algo-1", arguments), ("algo-2", arguments)]
    assert trial_of(estimator).status == "completed"
    assert [rule["RuleEvaluationStatus"] for rule in job.rule_job_summary()] == ["NoIssuesFound"]
    assert "[algo-2] rank 1 is done\n" in log
    assert f"saving to {estimator.latest_job_debugger_artifacts_path()}\n" in log
    assert (containers_of(job.name), leftovers(workspace)) == ([], [])


@pytest.mark.docker
def test_a_failing_host_fails_the_job_with_its_own_traceback(workspace) -> None:
    estimator = two_hosts(built_image("pytorch"), hyperparameters={"fault": "raise"})
    with pytest.raises(JobFailed, match=r"(?s)\(algo-2, rank 1\).*Traceback.*in load_batch.*ValueError: x") as raised:
        estimator.fit(logs=False)
    assert "gloo" not in str(raised.value)
    assert list(archive(estimator.model_data, "output.tar.gz")) == ["failure"]
    assert trial_of(estimator).status == "failed"
    assert trial_of(estimator).status_reason == "ddp_script.py (algo-2, rank 1) exited with code 1. ValueError: x"
    assert (containers_of(estimator.latest_training_job.name), leftovers(workspace)) == ([], [])


@pytest.mark.docker
def test_a_rule_sees_every_host_and_stops_them_all(s3_bucket, webhook) -> None:
    url, posts = webhook
    actions = [rule_configs.StopTraining(), rule_configs.Webhook(url)]
    rules = [Rule.custom("both", source=write_script("checks.py", BOTH_WORKERS), actions=actions)]
    options = {"hyperparameters": {"steps": 10_000}, "debugger_hook_config": DebuggerHookConfig(s3_bucket)}
    estimator = two_hosts(built_image("pytorch"), rules=rules, **options)
    estimator.fit(logs=False)

    check_losses(estimator)
    assert [report["stopped"] for report in reports_of_ranks(estimator.model_data)] == [True, True]
    assert estimator.latest_training_job.describe()["StopReason"] == "Stopped by the rule both."
    assert (trial_of(estimator).status, len(posts)) == ("stopped", 1)


@pytest.mark.docker
def test_a_host_that_is_killed_fails_the_job_and_its_trial(workspace, s3_bucket) -> None:
    """With no distribution, each host runs the script once."""
    second = """
    import os, socket, time
    if os.environ["SM_CURRENT_HOST"] == "algo-2":
        while socket.socket().connect_ex((os.environ["MASTER_ADDR"], 7777)):
            time.sleep(0.1)
        os.kill(os.getppid(), 9)
    """
    first = PATIENT.replace('print("ready", flush=True)', "server = socket.create_server(('', 7777))")
    script = write_script("train.py", second + first)
    estimator = PyTorch(script, image_uri=built_image("pytorch"), instance_count=2, output_path=s3_bucket, max_run=100)
    with pytest.raises(JobFailed, match="The host algo-2 was killed by SIGKILL"):
        estimator.fit(logs=False)
    assert (trial_of(estimator).status, archive(estimator.model_data)) == ("failed", {"checkpoint": b"saved"})
    assert (containers_of(estimator.latest_training_job.name), leftovers(workspace)) == ([], [])


def test_a_killed_worker_is_named_with_its_signal() -> None:
    estimator = PyTorch(DDP_SCRIPT, distribution=TWO_WORKERS, hyperparameters={"fault": "kill"})
    with pytest.raises(JobFailed, match=r"ddp_script.py \(rank 1\) was killed by SIGKILL") as raised:
        estimator.fit(logs=False)
    assert "gloo" not in str(raised.value)
    assert trial_of(estimator).status == "failed"
