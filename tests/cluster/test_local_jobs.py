"""Jobs on this machine, against what SageMaker and Docker do."""

from __future__ import annotations

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import boto3
import pytest

from tensortap.containers.images.engine import EngineError, connect
from tensortap.core.errors import ConfigError
from tensortap.core.modes import ModeKeys
from tensortap.core.stores import open_store
from tensortap.sdk import DebuggerHookConfig, PyTorch, TensorFlow
from tensortap.trials import create_trial
from tests.faults.unreliable import unreliable
from tests.support import wait_for
from tests.support.cli import tensortap, write_script
from tests.support.images import build_options, built_image, image_without_tensortap
from tests.support.jobs import archive, trial_of
from tests.support.platform import REGISTRY, ROLE

pytestmark = pytest.mark.usefixtures("workspace")
#: Saves one checkpoint again and again at one size, each time once the one before has been uploaded.
CHECKPOINTING = """
    import json, os, socket, time

    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    with socket.create_server(("", address[1])):
        socket.create_connection(address).close()
    os.chdir(os.environ["SM_CHECKPOINT_DIR"])
    os.remove("earlier")
    open("first", "w").close()
    for step in "12":
        with open("last", "w") as file:
            file.write(step)
        while not os.path.exists(os.environ["SM_CHANNEL_SIGNS"] + "/" + step):
            time.sleep(0.1)
    os.remove("first")
    data = os.environ["SM_CHANNEL_SIGNS"], os.environ["SM_CHANNEL_ONE"] + "/x"
    writable = [os.access(path, os.W_OK) for path in data]
    json.dump(writable, open(os.environ["SM_MODEL_DIR"] + "/writable", "w"))
"""


def test_a_job_of_one_host_with_checkpoints_on_another_s3_server(image_or_none, other_s3, s3_bucket) -> None:
    """Also: the script can meet at MASTER_ADDR, and in a container cannot change local data."""
    checkpoints = open_store(f"{s3_bucket}/checkpoints")
    checkpoints.put("earlier", b"0")
    Path("signs").mkdir()
    options = {"image_uri": image_or_none, "output_path": s3_bucket, "checkpoint_s3_uri": checkpoints.location}
    estimator = PyTorch(write_script("train.py", CHECKPOINTING), max_run=200, **options)
    estimator.fit({"signs": "signs", "one": write_script("x", "")}, wait=False)
    try:
        for step in "12":
            wait_for(
                lambda step=step: "last" in checkpoints.list("") and checkpoints.read("last") == step.encode(), step
            )
            assert "first" in checkpoints.list("")
            Path("signs", step).touch()
    except BaseException:
        estimator.latest_training_job.stop()
        raise
    finally:
        estimator.logs()
    assert list(checkpoints.list("")) == ["earlier", "last"]
    assert json.loads(archive(estimator.model_data)["writable"]) == [not image_or_none] * 2
    assert trial_of(estimator).status == "completed"


def test_settings_for_sagemaker_are_honoured_refused_or_named(moto_port, monkeypatch, capfd) -> None:
    """moto's S3 server keeps the key that an object was written under."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{moto_port}")
    client = boto3.session.Session().client("s3")
    client.create_bucket(Bucket="local-job")
    script = write_script("train.py", "")
    with pytest.raises(ConfigError, match="Pipe"):
        PyTorch(script, input_mode="Pipe").fit()
    PyTorch(script, output_path="s3://local-job", output_kms_key="key", volume_size=99, gpus=1).fit()
    assert 'With instance_type="process", these have no effect: volume_size, gpus.\n' in capfd.readouterr().err
    objects = open_store("s3://local-job").list("")
    assert {client.head_object(Bucket="local-job", Key=key).get("SSEKMSKeyId") for key in objects} == {"key"}


@pytest.mark.docker
def test_tensorflow_on_two_hosts_is_one_trial_and_trains_as_without_it() -> None:
    """Each host saves its report under the same name."""
    reports = []
    for hook in (False, None):
        estimator = TensorFlow(
            Path(__file__).with_name("mirrored_script.py"),
            image_uri=built_image("tensorflow"),
            instance_count=2,
            distribution={"multi_worker_mirrored_strategy": {"enabled": True}},
            debugger_hook_config=hook,
            max_run=250,
        )
        estimator.fit()
        saved = archive(estimator.model_data)
        reports.append([json.loads(saved[name]) for name in ("report.json", "report.algo-2.json")])
    assert reports[0] == reports[1]

    trial = trial_of(estimator)
    assert (trial.status, trial.attempts, trial.workers()) == ("completed", 1, ["worker_0", "worker_1"])
    for rank, report in enumerate(reports[1]):
        cluster = {"worker": ["algo-1:8890", "algo-2:8890"]}
        assert report["config"] == {
            "cluster": cluster,
            "environment": "cloud",
            "task": {"index": rank, "type": "worker"},
        }
        steps, losses = trial.tensor("loss_output_0").series("value", ModeKeys.TRAIN, worker=f"worker_{rank}")
        assert (steps.tolist(), losses[6:].tolist()) == (list(range(12)), report["losses"])


@pytest.mark.docker
def test_under_a_rootless_engine_a_container_reaches_the_loopback_by_the_relay(s3_bucket) -> None:
    """The engine is real, but only said to be rootless. The container gets a network of its own, as it would there."""
    as_rootless = "import tensortap.sdk.backends.docker.spec as spec; spec.is_rootless = lambda client: True"
    launcher = ["-c", f"{as_rootless}; from tensortap.sdk.cli import main; main()"]
    script = write_script("train.py", "import os; print(os.readlink('/proc/self/ns/net'))")
    options = ["--image", image_without_tensortap(), "--out", f"{s3_bucket}/run"]
    network = tensortap(*launcher, "run", *options, script, program=sys.executable).stdout
    assert network.startswith("net:")
    assert network.strip() != os.readlink("/proc/self/ns/net")
    assert create_trial(f"{s3_bucket}/run").status == "completed"


@pytest.mark.docker
def test_docker_context_chooses_the_engine(tmp_path, monkeypatch) -> None:
    build_options("pytorch")
    with connect() as client:
        engine = client.info()["ID"]
    host = os.environ.get("DOCKER_HOST", "unix:///var/run/docker.sock")
    monkeypatch.delenv("DOCKER_HOST", raising=False)
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    for name, address in (("absent", f"unix://{tmp_path}/absent.sock"), ("present", host)):
        subprocess.run(["docker", "context", "create", name, "--docker", f"host={address}"], check=True)
    subprocess.run(["docker", "context", "use", "absent"], check=True)
    monkeypatch.setenv("DOCKER_CONTEXT", "present")
    with connect() as client:
        assert client.info()["ID"] == engine
    monkeypatch.setenv("DOCKER_CONTEXT", "misspelt")
    with pytest.raises(EngineError, match="DOCKER_CONTEXT is 'misspelt'"), connect():
        pass


@pytest.mark.docker
def test_on_sagemaker_what_s3_refuses_at_the_end_is_in_the_jobs_output(platform, s3_bucket, monkeypatch) -> None:
    """The request is played, with the script's end held back until the server refuses."""
    platform.image = image_without_tensortap()
    waits = "import os, time\nwhile not os.path.exists('/opt/ml/output/go'): time.sleep(0.1)"
    options = {"image_uri": f"{REGISTRY}/mine:1", "role": ROLE, "instance_type": "ml.m5.xlarge"}
    hook = DebuggerHookConfig(f"{s3_bucket}/denying")
    estimator = PyTorch(write_script("train.py", waits), output_path=s3_bucket, debugger_hook_config=hook, **options)
    output = platform.folder / "job/algo-1/output"
    with unreliable(os.environ["AWS_ENDPOINT_URL_S3"]) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", server.url)
        estimator.fit(wait=False, job_name="job")
        trial = estimator.latest_job_debugger_artifacts_path()
        wait_for(lambda: open_store(trial).list(""), "the trial")
        server.faults.add("denying")
        (output / "go").touch()
        wait_for(lambda: platform.jobs["job"].state["TrainingJobStatus"] == "Completed", "the job's end", 200)
        server.faults.clear()
        assert create_trial(trial).status != "completed"

        (command,) = re.findall(r"output\.tar\.gz.* tensortap (sync .*)", "\n".join(platform.logged("job")))
        tensortap(*shlex.split(command), cwd=output / "data")
        assert create_trial(trial).status == "completed"
