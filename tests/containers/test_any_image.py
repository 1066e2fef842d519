"""Images that have no tensortap, and none of the libraries that it needs but NumPy 1.23."""

from __future__ import annotations

import json
import os
from datetime import datetime, timedelta, timezone
from pathlib import Path

import pytest

from tensortap.containers.images.engine import connect
from tensortap.core.modes import ModeKeys
from tensortap.sdk import DebuggerHookConfig, Estimator
from tensortap.trials import create_trial
from tests.support import wait_for
from tests.support.cli import tensortap, write_script
from tests.support.images import built_image, image_without_tensortap
from tests.support.jobs import leftovers, logged, trial_of

pytestmark = [pytest.mark.docker, pytest.mark.usefixtures("workspace")]
TRAIN = """
    import importlib.util, json, os, numpy, torch

    model, losses = torch.nn.Linear(4, 1), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(5):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(torch.randn(8, 4)), torch.ones(8, 1))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    shm = os.statvfs("/dev/shm")
    found = [name for name in ("boto3", "urllib3", "typer") if importlib.util.find_spec(name)]
    print(json.dumps([losses, numpy.__version__[:4], found, shm.f_blocks * shm.f_frsize]))
"""


def losses_in(path: str) -> list[float]:
    trial = create_trial(path)
    assert trial.status == "completed"
    return trial.tensor("mse_loss_output_0").series("value", ModeKeys.TRAIN)[1].tolist()


def test_run_records_to_s3_and_leaves_the_script_its_own_packages(workspace, s3_bucket) -> None:
    write_script("train.py", TRAIN)
    write_script("secrets.py", "raise SystemExit('The working directory is not ours to import from.')")
    write_script("debug.json", json.dumps({"Rules": ["ExplodingTensor"]}))
    options = ["--image", image_without_tensortap(), "--shm-size", "300m", "--config", "debug.json"]
    result = tensortap("run", *options, "--out", f"{s3_bucket}/run", "--", "sh", "-c", "PYTHONPATH= python -I train.py")
    assert json.loads(result.stdout) == [losses_in(f"{s3_bucket}/run"), "1.23", [], 300 << 20]
    assert f"saving to {s3_bucket}/run\n" in result.stderr
    assert "The rule ExplodingTensor could not run" not in result.stderr
    assert "Too short to tell" in result.stderr
    assert leftovers(workspace) == []


def test_an_image_with_an_entry_point_of_its_own_is_recorded(workspace, s3_bucket, capfd) -> None:
    write_script("context/train.py", TRAIN)
    lines = [f"FROM {image_without_tensortap()}", "COPY train.py /", 'ENTRYPOINT ["python", "/train.py"]']
    write_script("context/Dockerfile", "\n".join(lines))
    with connect() as client:
        image, _ = client.images.build(path="context", rm=True)
    try:
        estimator = Estimator(image.id, debugger_hook_config=DebuggerHookConfig(s3_bucket), shm_size="1g")
        estimator.fit()
    finally:
        with connect() as client:
            client.images.remove(image.id)
    (printed,) = (json.loads(line) for line in capfd.readouterr().out.splitlines() if line.startswith("[["))
    assert (printed[0], printed[-1]) == (losses_in(estimator.latest_job_debugger_artifacts_path()), 1 << 30)
    assert leftovers(workspace) == []


def test_gpus_are_asked_of_the_engine() -> None:
    """No machine has that many, so the refusal shows that the request was made."""
    options = ["--image", image_without_tensortap(), "--gpus", "999"]
    assert "cannot give the container a GPU" in tensortap("run", *options, write_script("a.py", ""), code=2).stderr


def test_credentials_that_expire_are_renewed_in_the_container(workspace, s3_bucket, monkeypatch) -> None:
    def issue(key: str) -> None:
        given = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": secret, "Expiration": expiry}
        Path("issued.new").write_text(json.dumps(given))
        os.replace("issued.new", "issued.json")

    expiry = f"{datetime.now(timezone.utc) + timedelta(minutes=5):%Y-%m-%dT%H:%M:%SZ}"
    known, secret = os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
    issue(known)
    write_script("aws-config", f"[default]\ncredential_process = cat {workspace}/issued.json")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(workspace / "aws-config"))
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    script = """
        import time, boto3
        while True:
            credentials = boto3.Session().get_credentials()
            assert credentials.refresh_needed(20 * 60) and not credentials.refresh_needed(15 * 60)
            print("has", credentials.access_key, flush=True)
            time.sleep(0.3)
    """
    estimator = Estimator(built_image("pytorch"), entry_point=write_script("a.py", script), output_path=s3_bucket)
    estimator.max_run = 60
    estimator.fit(wait=False)
    wait_for(lambda: logged(workspace, f"has {known}"), "the script")
    issue("another-key")
    wait_for(lambda: logged(workspace, "has another-key"), "the new credentials", 30)
    issue(known)
    estimator.latest_training_job.stop()
    estimator.latest_training_job.wait(logs=False)
    assert trial_of(estimator).status == "stopped"
    assert leftovers(workspace) == []
