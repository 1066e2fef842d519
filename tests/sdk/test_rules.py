"""Rules evaluated while a job runs, and their actions."""

from __future__ import annotations

import json
from pathlib import Path

import pytest

from tensortap.core.modes import ModeKeys
from tensortap.sdk import CollectionConfig, DebuggerHookConfig, JobFailed, PyTorch, Rule, rule_configs
from tensortap.trials import create_trial, diagnose
from tests.support import wait_for
from tests.support.cli import tensortap, write_script
from tests.support.jobs import SECRET, archive, leftovers, trial_of
from tests.support.s3 import free_ports

TRAIN = """
    import argparse, os, signal, sys, time
    import torch
    from torch import nn
    from torch.nn import functional as F

    parser = argparse.ArgumentParser()
    parser.add_argument("--bias", type=float, default=0)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--nan_at", type=int, default=-1)
    args = parser.parse_args()

    def save(number, frame):
        with open(os.path.join(os.environ.get("SM_MODEL_DIR", "."), "checkpoint"), "w") as file:
            file.write("saved")
        sys.exit(0)

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(8, 64), nn.Linear(64, 2)
            nn.init.constant_(self.first.bias, args.bias)

        def forward(self, x):
            return self.second(F.relu(self.first(x)))

    signal.signal(signal.SIGTERM, save)
    torch.manual_seed(0)
    net = Net()
    optimizer = torch.optim.SGD(net.parameters(), 0.3)
    for step in range(args.steps):
        x = torch.randn(32, 8)
        optimizer.zero_grad()
        F.cross_entropy(net(x * float("nan") if step == args.nan_at else x), (x[:, 0] > 0).long()).backward()
        optimizer.step()
        time.sleep(0.02 * (step > 100))
"""
RULES = """
    import os, time
    from tensortap.trials.rules import Finding, Rule, need, rule

    class Heavy(Rule):
        needs = [need("weights", reductions=["l2"], save_interval=7)]

        def __init__(self, limit: float = 1e9):
            self.limit = limit

        def check(self, trial):
            steps, norms = trial.tensor("Net_first.weight").series("l2")
            if 7 in steps and norms[-1] > self.limit:
                return Finding(f"The norm is over {self.limit}.", step=steps[-1])

    def has_values(trial, name):
        return trial.tensor(name).value(3).shape != (2,)

    def crashes(trial):
        return 1 / 0

    def dies(trial):
        os._exit(3)

    def hangs(trial):
        time.sleep(1000)

    @rule()
    def always(trial, text="no"):
        print("a rule may print")
        return text
"""


def statuses(estimator) -> dict[str, str]:
    summary = estimator.latest_training_job.rule_job_summary()
    return {one["RuleConfigurationName"]: one["RuleEvaluationStatus"] for one in summary}


def details(estimator) -> dict[str, str]:
    return {
        one["RuleConfigurationName"]: one["StatusDetails"] for one in estimator.latest_training_job.rule_job_summary()
    }


def custom(name, **options):
    return Rule.custom(name, source=write_script("checks/rules.py", RULES), **options)


def test_a_rule_stops_the_job_and_posts_once(estimator_for, workspace, webhook) -> None:
    url, posts = webhook
    actions = rule_configs.ActionList(rule_configs.StopTraining(), rule_configs.Webhook(url))
    rules = [Rule.sagemaker(rule_configs.dead_relu(), actions=actions), custom("hangs"), custom("dies")]
    estimator = estimator_for(TRAIN, hyperparameters={"bias": -9, "steps": 10_000}, rules=rules)
    estimator.fit(logs=False)

    job, trial = estimator.latest_training_job, trial_of(estimator)
    assert (job.describe()["TrainingJobStatus"], trial.status) == ("Stopped", "stopped")
    assert "DeadRelu" in trial.status_reason
    assert archive(estimator.model_data) == {"checkpoint": b"saved"}
    assert trial.metadata["health_record"]
    assert not [gap for gap in trial.gaps if "last few seconds" in gap.what]
    assert statuses(estimator)["hangs"] in ("Stopped", "Error")
    assert (statuses(estimator)["DeadRelu"], statuses(estimator)["dies"]) == ("IssuesFound", "Error")
    assert "exited with code 3" in details(estimator)["dies"]

    ((path, body),) = posts
    assert (path, body["rule"], body["job_name"]) == (f"/{SECRET}", "DeadRelu", job.name)
    assert body["findings"][0]["where"] == "after first"
    assert "The rule DeadRelu fired" in Path(estimator.model_data).with_name("log.txt").read_text()
    kept = [path.read_bytes() for path in Path("trials-out").rglob("*") if path.is_file()]
    kept += archive(estimator.model_data, "output.tar.gz").values()
    assert not any(SECRET.encode() in data for data in kept)
    assert leftovers(workspace) == []


def test_rules_get_their_data_beside_the_users_collections(estimator_for, s3_bucket) -> None:
    built_in = ["dead_relu", "vanishing_gradient", "weight_update_ratio", "loss_not_decreasing", "confusion"]
    rules = [Rule.sagemaker(getattr(rule_configs, name)()) for name in (*built_in, "overfit")]
    biases = [CollectionConfig("biases", {"save_interval": 3})]
    rules += [
        custom("Heavy", rule_parameters={"limit": "0.5"}, instance_type="ml.t3.medium", volume_size_in_gb=10),
        custom("has_values", rule_parameters={"name": "Net_second.bias"}, collections_to_save=biases),
        custom("crashes"),
    ]
    hook = DebuggerHookConfig(s3_bucket, None, {"save_interval": 50}, [CollectionConfig("gradients")])
    estimator = estimator_for(TRAIN, rules=rules, debugger_hook_config=hook)
    estimator.fit(logs=False)

    problems = {name: status for name, status in statuses(estimator).items() if status != "NoIssuesFound"}
    assert problems == {"Overfit": "Error", "Heavy": "IssuesFound", "crashes": "Error"}
    assert "passes of evaluation" in details(estimator)["Overfit"]
    assert "ZeroDivisionError" in details(estimator)["crashes"]
    trial = trial_of(estimator)
    assert list(trial.tensor("gradient/Net_first.weight").values(ModeKeys.TRAIN)) == [0, 50]

    write_script("checks/rules.py", "raise SystemExit('diagnose must not run this')")
    diagnosis = diagnose(trial)
    assert [one.message for one in diagnosis.findings if one.rule == "Heavy"] == ["The norm is over 0.5."]
    assert {"DeadRelu", "has_values"} <= set(diagnosis.checked)
    assert {"Overfit", "crashes"} <= {one.rule for one in diagnosis.skipped}


def test_statuses_change_while_the_job_runs(workspace, capfd) -> None:
    nobody = rule_configs.Webhook(f"http://127.0.0.1:{free_ports(1)[0]}/{SECRET}")
    rules = [
        custom("always", rule_parameters={"text": "Look."}, actions=nobody),
        custom("hangs"),
        Rule.sagemaker(rule_configs.exploding_tensor()),
    ]
    script = write_script("wait.py", f"import os, time\nwhile not os.path.exists('{workspace}/go'): time.sleep(0.05)")
    estimator = PyTorch(script, rules=rules, environment={"TENSORTAP_RULE_TIMEOUT": 5}, max_run=100)
    estimator.fit(wait=False)
    during = {"always": "IssuesFound", "hangs": "Error", "ExplodingTensor": "InProgress"}
    wait_for(lambda: statuses(estimator) == during, "two rules to end")
    assert set(estimator.latest_training_job.rule_job_summary()[0]) == {
        *("RuleConfigurationName", "RuleEvaluationJobArn", "RuleEvaluationStatus", "StatusDetails", "LastModifiedTime")
    }
    Path("go").touch()
    estimator.latest_training_job.wait()

    assert estimator.latest_training_job.describe()["TrainingJobStatus"] == "Completed"
    assert statuses(estimator) == {**during, "ExplodingTensor": "Error"}
    assert "over 5 seconds" in details(estimator)["hangs"]
    assert details(estimator)["ExplodingTensor"].startswith("Nothing captured")
    log = capfd.readouterr().out
    assert "The webhook of always failed with ConnectionRefusedError" in log
    assert SECRET not in log


def test_a_custom_rules_wrong_parameter_fails_the_job_before_its_script(workspace) -> None:
    script = write_script("touch.py", f"open('{workspace}/ran', 'w')")
    estimator = PyTorch(script, rules=[custom("Heavy", rule_parameters={"limt": 1})])
    with pytest.raises(JobFailed, match="Did you mean 'limit'"):
        estimator.fit(logs=False)
    assert not Path("ran").exists()
    assert statuses(estimator) == {"Heavy": "Error"}


def test_run_stops_at_the_first_nan(workspace, image_or_none, webhook) -> None:
    url, posts = webhook
    write_script("checks/rules.py", RULES)
    rules = [
        {"RuleConfigurationName": "non_finite", "Actions": ["stop", {"webhook": url}]},
        {"RuleConfigurationName": "Heavy", "Source": "rules.py"},
        "exploding_tensor",
    ]
    write_script("checks/debug.json", json.dumps({"Rules": rules}))
    options = [
        "--config",
        "checks/debug.json",
        "--out",
        "trial",
        *(["--image", image_or_none] if image_or_none else []),
    ]
    result = tensortap("run", *options, write_script("train.py", TRAIN), "--steps", 10_000, "--nan_at", 37)

    trial = create_trial("trial")
    assert (trial.status, Path("checkpoint").read_text()) == ("stopped", "saved")
    assert "non_finite" in trial.status_reason
    assert [body["findings"][0]["step"] for _, body in posts] == [37]
    assert SECRET not in result.stderr
    assert {one.rule: one.step for one in diagnose(trial).findings}["exploding_tensor"] == 37


def test_run_stops_a_script_that_hangs(workspace) -> None:
    stalled = {"rule_to_invoke": "StalledTrainingRule", "threshold": "1", "stop_training_on_fire": "True"}
    write_script("debug.json", json.dumps({"Rules": [{"RuleParameters": stalled}]}))
    script = write_script("train.py", TRAIN + "    time.sleep(200)\n")
    tensortap("run", "--config", "debug.json", "--out", "trial", script, "--steps", 3)
    assert create_trial("trial").status_reason.startswith("Stopped by the rule StalledTrainingRule.")


def test_run_refuses_a_wrong_rule(workspace) -> None:
    write_script("debug.json", json.dumps({"Rules": ["DeadRelus"]}))
    result = tensortap("run", "--config", "debug.json", "--out", "trial", write_script("train.py", ""), code=2)
    assert "debug.json: There is no built-in rule 'DeadRelus'. Did you mean 'DeadRelu'?" in result.stderr
    assert not Path("trial").exists()
