"""Every way for a job to end other than well, on both back ends."""

from __future__ import annotations

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import boto3
import pytest

from tensortap.sdk import DebuggerHookConfig, JobFailed, PyTorch
from tensortap.trials import create_trial
from tests.support import missing, wait_for
from tests.support.cli import write_script
from tests.support.images import containers_of
from tests.support.jobs import PATIENT, archive, leftovers, logged, trial_of
from tests.support.s3 import s3_server


def status_of(estimator) -> str:
    return estimator.latest_training_job.describe()["TrainingJobStatus"]


def test_an_exception_comes_back_with_its_traceback(estimator_for, workspace) -> None:
    estimator = estimator_for(
        """
        import sys
        sys.stderr.write("\\rnoise" * 100_000)
        def load_batch():
            raise ValueError("x")
        load_batch()
        """
    )
    with pytest.raises(JobFailed, match=r"(?s)Traceback.*in load_batch.*ValueError: x") as raised:
        estimator.fit(logs=False)
    assert "noisenoise" not in str(raised.value)
    failure = archive(estimator.model_data, "output.tar.gz")["failure"].decode()
    assert failure.startswith("train.py exited with code 1. ValueError: x\n")
    assert "line 5, in load_batch" in failure
    assert estimator.latest_training_job.describe()["FailureReason"] == failure
    assert (status_of(estimator), trial_of(estimator).status) == ("Failed", "failed")
    assert "ValueError: x" in trial_of(estimator).status_reason
    assert leftovers(workspace) == []


def test_a_killed_script_fails_and_names_the_signal(estimator_for) -> None:
    estimator = estimator_for("import os; os.kill(os.getpid(), 9)")
    with pytest.raises(JobFailed, match="killed by SIGKILL"):
        estimator.fit()
    assert (status_of(estimator), trial_of(estimator).status) == ("Failed", "failed")


def test_a_killed_supervisor_fails_the_job(estimator_for) -> None:
    estimator = estimator_for("import os, time; os.kill(os.getppid(), 9); time.sleep(200)")
    with pytest.raises(JobFailed, match="killed by SIGKILL"):
        estimator.fit()
    assert status_of(estimator) == "Failed"


def test_a_requirement_that_cannot_be_met_fails_before_the_script(estimator_for, capfd) -> None:
    write_script("src/requirements.txt", "--no-index\n./absent-1.0-py3-none-any.whl\n")
    estimator = estimator_for("print('trained')", source_dir="src")
    with pytest.raises(JobFailed, match=r"(?s)pip install -r requirements.txt exited with code 1.*absent"):
        estimator.fit()
    assert "trained" not in capfd.readouterr().out


def test_a_full_disk_fails_the_job(estimator_for, workspace) -> None:
    disk = workspace.with_name("tmp")
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk], capture_output=True).returncode:
        missing("Mounting a small disk needs root.")
    try:
        estimator = estimator_for("import os; open(os.environ['SM_MODEL_DIR'] + '/big', 'wb').write(bytes(9_000_000))")
        with pytest.raises(JobFailed, match="No space left"):
            estimator.fit()
        assert (status_of(estimator), trial_of(estimator).status) == ("Failed", "failed")
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_model_that_cannot_be_saved_fails_the_job_and_is_kept(estimator_for, workspace) -> None:
    estimator = estimator_for(PATIENT)
    estimator.fit(wait=False)
    output = Path(estimator.model_data).parent
    shutil.rmtree(output)
    output.touch()
    wait_for(lambda: logged(workspace, "ready"), "the script")
    estimator.latest_training_job.stop()
    with pytest.raises(JobFailed, match="could not be saved") as raised:
        estimator.latest_training_job.wait()
    (kept,) = leftovers(workspace)
    assert str(kept) in str(raised.value)
    assert (kept / "ml/model/checkpoint").read_text() == "saved"


def test_a_trial_that_cannot_be_uploaded_is_kept(workspace, tmp_path_factory, monkeypatch, capfd) -> None:
    debug = DebuggerHookConfig("s3://bucket/runs")
    estimator = PyTorch(write_script("train.py", PATIENT), debugger_hook_config=debug)
    with s3_server(tmp_path_factory.mktemp("s3")) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        boto3.client("s3").create_bucket(Bucket="bucket")
        estimator.fit(wait=False)
    wait_for(lambda: logged(workspace, "ready"), "the script")
    estimator.latest_training_job.stop()
    estimator.latest_training_job.wait(logs=False)
    (kept,) = leftovers(workspace)
    assert f"The rest is kept in {kept}/ml/output/tensors." in capfd.readouterr().err
    assert create_trial(kept / "ml/output/tensors").status == "stopped"
    assert archive(estimator.model_data) == {"checkpoint": b"saved"}


def test_a_job_can_be_stopped_as_it_starts(estimator_for) -> None:
    estimator = estimator_for(PATIENT, debugger_hook_config=False)
    estimator.fit(wait=False)
    estimator.latest_training_job.stop()
    estimator.latest_training_job.wait(timeout=60)
    assert status_of(estimator) == "Stopped"


def test_stop_runs_the_scripts_handler_once(estimator_for, workspace) -> None:
    estimator = estimator_for(PATIENT)
    estimator.fit(wait=False)
    job = estimator.latest_training_job
    assert (status_of(estimator), trial_of(estimator).status) == ("InProgress", "running")
    wait_for(lambda: logged(workspace, "ready"), "the script")
    with pytest.raises(TimeoutError):
        job.wait(timeout=0.1)
    job.stop()
    job.stop()
    job.wait()
    assert (status_of(estimator), trial_of(estimator).status) == ("Stopped", "stopped")
    assert archive(estimator.model_data) == {"checkpoint": b"saved"}


def test_stop_reaches_a_script_behind_a_shell(estimator_for, workspace) -> None:
    write_script("src/train.py", PATIENT)
    estimator = estimator_for("python train.py\necho after", entry_point="go.sh", source_dir="src")
    estimator.fit(wait=False)
    wait_for(lambda: logged(workspace, "ready"), "the script")
    estimator.latest_training_job.stop()
    estimator.latest_training_job.wait()
    assert archive(estimator.model_data) == {"checkpoint": b"saved"}


def test_max_run_stops_even_a_script_that_ignores_sigterm(estimator_for, monkeypatch) -> None:
    monkeypatch.setenv("TENSORTAP_STOP_GRACE", "0.5")
    estimator = estimator_for("trap '' TERM; exec sleep 200", entry_point="go.sh", max_run=1.5)
    estimator.fit()
    assert status_of(estimator) == "Stopped"
    assert "max_run" in trial_of(estimator).status_reason
    assert "SIGKILL" in trial_of(estimator).status_reason


def _launcher(image: str | None, wait: bool) -> list[str]:
    options = {"entry_point": "train.py", "image_uri": image}
    code = "import json, sys; from tensortap.sdk import PyTorch; PyTorch(**json.loads(sys.argv[1]))"
    return [sys.executable, "-c", f"{code}.fit(job_name=sys.argv[2], wait={wait})", json.dumps(options)]


def test_ctrl_c_stops_the_job(workspace, image_or_none) -> None:
    write_script("train.py", PATIENT)
    name = f"job-{os.urandom(4).hex()}"
    with subprocess.Popen([*_launcher(image_or_none, True), name], stdout=subprocess.PIPE, text=True) as launcher:
        assert launcher.stdout.readline() == "ready\n"
        launcher.send_signal(signal.SIGINT)
        assert "handled" in launcher.communicate(timeout=60)[0]
    assert launcher.returncode == -signal.SIGINT
    assert create_trial(f"trials-out/{name}/debug-output").status == "stopped"
    assert not (image_or_none and containers_of(name))
    assert leftovers(workspace) == []


def test_a_job_outlives_its_launcher(workspace, image_or_none) -> None:
    write_script(
        "train.py",
        """
        import os, time
        time.sleep(2)
        open(os.environ["SM_MODEL_DIR"] + "/model", "w").write("done")
        """,
    )
    name = f"job-{os.urandom(4).hex()}"
    subprocess.run([*_launcher(image_or_none, False), name], check=True, timeout=60)
    wait_for(lambda: not leftovers(workspace), "the job to tidy up")
    assert archive(f"trials-out/{name}/output/model.tar.gz") == {"model": b"done"}
    assert not (image_or_none and containers_of(name))
