"""Both versions launch our image in their local mode, and one without tensortap on a stand-in for SageMaker."""

import ipaddress
import json
import os
import socket
import subprocess
from contextlib import ExitStack, suppress
from functools import partial
from urllib.parse import urlsplit

import boto3
import numpy as np
import pytest
from docker.errors import APIError
from filelock import FileLock

from smdebug import modes
from tensortap.containers.contract.transfer import download
from tensortap.containers.images.engine import connect
from tensortap.containers.relay import relaying
from tensortap.trials import diagnose
from tests.docs.pages import Page
from tests.official.conftest import SCRIPTS, extra_of, quiet_sdk
from tests.official.scripts.source.train import train
from tests.support import CACHE, missing
from tests.support.images import built_image, image_without_tensortap
from tests.support.offline import BUCKET, SOURCE, has_route_out, program
from tests.support.once import once
from tests.support.platform import Platform, moto_server
from tests.support.s3 import s3_server

pytestmark = pytest.mark.docker
only_v2 = pytest.mark.parametrize("version", ["v2"])
only_v3 = pytest.mark.parametrize("version", ["v3"])


@pytest.fixture
def run(version, tmp_path_factory, monkeypatch):
    if has_route_out():
        missing('The sagemaker package runs only with no route out. Use make test-all ENGINE=".ci/docker-sandbox run".')
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}{CACHE / 'compose' / 'bin'}")
    if subprocess.run("docker compose version || docker-compose version", shell=True, capture_output=True).returncode:
        missing("Docker Compose is not installed. .ci/run installs it.")
    return once(tmp_path_factory, f"official-{version}", partial(launch_all, version, monkeypatch))


def launch_all(version, monkeypatch, folder):
    python, image = program(extra_of(version)), built_image("pytorch")
    with ExitStack() as stack, connect() as client:
        (folder / "server").mkdir()
        s3 = stack.enter_context(s3_server(folder / "server"))
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", s3)
        boto3.session.Session().client("s3").create_bucket(Bucket=BUCKET.removeprefix("s3://"))
        platform = Platform(stack.enter_context(moto_server(folder)), folder / "platform")
        stack.callback(platform.close)
        platform.image = image_without_tensortap()
        platform.restarts_spot_jobs = True

        instead = {"s3://bucket": BUCKET, '"src"': "SOURCE"}
        page = Page("docs/sagemaker.md", instead=instead, section="Keep AWS's SDK")
        (folder / "page.py").write_text(page.program())

        # An engine that is running for the first time does not list its bridge's gateway.
        bridge = client.networks.get("bridge").attrs["IPAM"]["Config"][0]
        gateway = bridge.get("Gateway") or str(ipaddress.ip_network(bridge["Subnet"])[1])
        listener = stack.enter_context(socket.create_server((gateway, 0)))
        stack.enter_context(relaying(listener, partial(socket.create_connection, ("127.0.0.1", urlsplit(s3).port))))
        variables = {
            "IMAGE": image,
            "S3_FROM_CONTAINERS": f"http://{gateway}:{listener.getsockname()[1]}",
            "AWS_ENDPOINT_URL": platform.url,
            "SAGEMAKER_VALIDATE_ROLE": "false",
            "PYTHONPATH": SOURCE,
        }
        # Local mode always names its network alike, and leaves it and its containers behind.
        with FileLock(CACHE / "local-mode.lock", timeout=590):
            try:
                result = subprocess.run(
                    [python, SCRIPTS / f"{version}.py"],
                    cwd=folder,
                    env={**os.environ, **variables, **quiet_sdk(folder)},
                    capture_output=True,
                    text=True,
                    timeout=550,
                )
            finally:
                remove_leftovers(client, folder)
        (folder / "requests.json").write_text(json.dumps([job.request for job in platform.jobs.values()]))
        if result.returncode == 0:
            download(BUCKET, folder / "s3")
    return result


def remove_leftovers(client, folder):
    for container in client.containers.list(all=True, filters={"label": "com.docker.compose.project"}):
        if container.labels["com.docker.compose.project.working_dir"].startswith(str(folder)):
            container.remove(force=True)
    for network in client.networks.list(names=["sagemaker-local"]):
        with suppress(APIError):
            network.remove()


def test_a_job_records_the_true_gradients(run):
    trial = run.trial(run["completed"]["trial"])
    assert (run["completed"]["error"], trial.status, trial.attempts, trial.gaps) == (None, "completed", 1, [])
    found = trial.tensor("gradient/Sequential_0.weight").values(modes.TRAIN)
    np.testing.assert_allclose([found[step] for step in range(6)], list(train()), atol=1e-6)


def test_built_in_and_custom_rules_run_and_the_trial_keeps_what_they_found(run):
    assert run["completed"]["rules"] == {"DeadRelu": "NoIssuesFound", "Own": "IssuesFound"}
    findings = diagnose(run.trial(run["completed"]["trial"])).findings
    assert ("Own", "It saw six norms.") in [(finding.rule, finding.message) for finding in findings]


@only_v2
def test_an_estimators_own_methods_tell_of_our_trial_and_rules(run):
    assert run["completed"]["own_path"] == run["completed"]["trial"]
    assert run["completed"]["own_path"].startswith(str(run.folder / "out"))
    assert run["completed"]["own_rules"] == ["NoIssuesFound", "IssuesFound"]
    options = run.trial(run["completed"]["trial"]).metadata["options"]
    assert (options["profile_start_step"], options["profile_steps"]) == (2, 3)


@pytest.mark.parametrize("job", ["stopped", "on SageMaker"])
def test_a_rule_stops_the_job_and_the_trial_reaches_s3(run, job):
    assert run[job]["trial"].startswith(BUCKET)
    trial = run.trial(run[job]["trial"])
    assert (run[job]["error"], run[job]["rules"]) == (None, {"ExplodingTensor": "IssuesFound"})
    assert trial.status == "stopped"
    assert trial.status_reason.startswith("Stopped by the rule ExplodingTensor.")
    assert 3 < trial.step_count(modes.TRAIN) < 900


def test_a_local_stop_runs_the_scripts_handler_and_loses_nothing(run):
    assert "The script heard SIGTERM." in run.log
    assert run.trial(run["stopped"]["trial"]).gaps == []


def test_the_request_asks_nothing_of_the_debugger_service(run):
    request = json.loads((run.folder / "requests.json").read_text())[0]
    assert not {"DebugHookConfig", "DebugRuleConfigurations", "ProfilerRuleConfigurations"} & request.keys()
    assert request.get("ProfilerConfig") in (None, {"DisableProfiler": True})
    assert "/pytorch-training:2.6" in request["AlgorithmSpecification"]["TrainingImage"]


def test_the_launch_ends_with_the_verdict(run):
    for job in ("stopped", "on SageMaker"):
        before, found, _ = run.log.partition(f"See the trial with: tensortap show {run[job]['trial']}")
        assert found
        assert "ERROR non_finite at step 3" in before.rpartition(f"is {run[job]['trial']}")[2]


@only_v2
def test_a_job_that_would_not_be_recorded_is_refused(run):
    assert "has the Python py39" in run["old Python"]
    assert "asks for MPI" in run["MPI"]


@only_v3
def test_each_start_of_a_spot_job_is_an_attempt(run):
    attempts = [run.trial(run["spot"]["trial"], attempt) for attempt in (0, 1)]
    assert [(one.attempts, one.workers(), one.step_count(modes.TRAIN)) for one in attempts] == [
        (2, ["worker_0"], 6)
    ] * 2


def test_a_failure_is_raised_and_the_trial_has_its_cause(run):
    trial = run.trial(run["failed"]["trial"])
    assert run["failed"]["error"].startswith("RuntimeError")
    assert (trial.status, trial.step_count(modes.TRAIN)) == ("failed", 3)
    assert trial.status_reason.endswith("ValueError: a bad batch")


@only_v3
def test_the_trial_says_how_a_killed_script_ended(run):
    trial = run.trial(run["killed"]["trial"])
    assert trial.status == "failed"
    assert "SIGKILL" in trial.status_reason


@only_v3
def test_the_training_process_uploads_its_steps_and_its_status_by_itself(run):
    trial = run.trial(f"{BUCKET}/alone")
    assert (trial.status, trial.status_reason, trial.attempts) == ("failed", "ValueError: a bad batch", 1)
    assert trial.steps(modes.TRAIN) == [0, 1, 2]


@only_v3
def test_the_example_in_the_docs_runs(run):
    assert run["the docs"] == "completed"
