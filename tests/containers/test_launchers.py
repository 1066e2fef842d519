"""What `train` does in the place of the entry points of AWS's images, and around AWS's own launchers."""

from __future__ import annotations

import json
import signal
import socket
import subprocess
import sys
from collections import deque
from pathlib import Path

import psutil
import pytest

from tensortap.containers import instance, wrapper
from tensortap.containers.contract.hosts import Hosts
from tensortap.containers.contract.layout import HYPERPARAMETERS, RESOURCES, Layout
from tensortap.containers.launchers import TOOLKIT
from tensortap.containers.train import train
from tensortap.core.errors import ConfigError
from tests.support.cli import write_script
from tests.support.jobs import PATIENT

REPORT = """
    import json, os, socket, sys
    json.dump({**os.environ, "name": socket.gethostname(), "argv": sys.argv[1:]}, open(os.environ["REPORT"], "w"))
"""
HOSTNAME_SOURCE = """
    #include <string.h>
    int gethostname(char *name, size_t size) { strncpy(name, PLACEHOLDER_HOSTNAME, size); return 0; }
"""


@pytest.fixture
def run_job(workspace):
    """Returns the outcome, and what the script saw."""

    def run(hyperparameters=None, command=(), **variables):
        layout = Layout(workspace / "ml")
        write_script(layout.code / "train.py", REPORT)
        layout.write_config(HYPERPARAMETERS, {"sagemaker_program": "train.py", **(hyperparameters or {})})
        report = workspace / "report.json"
        outcome = train(layout, deque(), {"REPORT": str(report), **variables}, command)
        return outcome, json.loads(report.read_text()) if report.exists() else None

    return run


@pytest.mark.parametrize("kind", ["mpi", "distributed_dataparallel", "parameter_server"])
def test_a_distribution_that_would_train_each_host_alone_fails_the_job(run_job, workspace, kind) -> None:
    outcome, seen = run_job({f"sagemaker_{kind}_enabled": "true"})
    assert (outcome.status, seen) == ("failed", None)
    assert "each host would train alone" in (workspace / "ml/output/failure").read_text()
    assert run_job({f"sagemaker_{kind}_enabled": "false"})[0].status == "completed"


def test_on_sagemaker_a_host_has_its_name_and_efa(run_job, workspace, monkeypatch) -> None:
    monkeypatch.setenv("TRAINING_JOB_ARN", "arn:aws:sagemaker:us-east-1:123456789012:training-job/mine")
    monkeypatch.setattr(instance, "HOSTNAME_SOURCE", Path(write_script("changehostname.c", HOSTNAME_SOURCE)))
    hosts = {"hosts": ["127.0.0.1", "127.0.0.2"], "current_host": "127.0.0.2"}
    Layout(workspace / "ml").write_config(RESOURCES, {**hosts, "current_instance_type": "ml.p4d.24xlarge"})
    _, seen = run_job(NCCL_DEBUG="INFO")
    assert (seen["name"], seen["NCCL_HOSTID"]) == ("127.0.0.2", "127.0.0.2")
    assert (seen["FI_PROVIDER"], seen["FI_EFA_USE_DEVICE_RDMA"], seen["NCCL_DEBUG"]) == ("efa", "1", "INFO")


def test_a_host_waits_until_the_others_have_names(monkeypatch) -> None:
    asked = []

    def resolve(name):
        asked.append(name)
        if name == "algo-3" or (name == "algo-2" and asked.count(name) == 1):
            raise socket.gaierror

    monkeypatch.setattr(socket, "gethostbyname", resolve)
    instance.await_hosts(Hosts(("algo-1", "algo-2"), "algo-1"), give_up=lambda: False)
    assert asked == ["algo-1", "algo-2", "algo-2"]
    monkeypatch.setattr(instance, "_DNS_SECONDS", 0)
    with pytest.raises(ConfigError, match="algo-3 was not found"):
        instance.await_hosts(Hosts(("algo-1", "algo-3"), "algo-1"), give_up=lambda: False)


def test_an_image_with_the_toolkit_starts_the_script_with_it(run_job, workspace, monkeypatch) -> None:
    assert run_job({"k": "5"}, [TOOLKIT])[1]["argv"] == ["--k", "5"]
    toolkit = "import subprocess, sys; subprocess.run([sys.executable, 'ml/code/train.py', '-k', '5'])"
    write_script("site/sagemaker_training/cli/train.py", toolkit)
    monkeypatch.syspath_prepend("site")
    outcome, seen = run_job({"k": "5", "sagemaker_mpi_enabled": "true"}, [TOOLKIT], PYTHONPATH="site")
    assert (outcome.status, seen["argv"]) == ("completed", ["-k", "5"])


def test_a_signal_reaches_the_script_below_a_launcher_that_passes_none_on(workspace) -> None:
    write_script("train.py", PATIENT)
    write_script(
        "x/sm_drivers/driver.py", "import subprocess, sys; sys.exit(subprocess.call([sys.executable, 'train.py']))"
    )
    command = [sys.executable, "-m", wrapper.__name__, "sh", "-c", f"{sys.executable} x/sm_drivers/driver.py; exit $?"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as launcher:
        assert launcher.stdout.readline() == "ready\n"
        launcher.terminate()
        assert (launcher.stdout.read(), launcher.wait()) == ("handled\n", 0)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as launcher:
        assert launcher.stdout.readline() == "ready\n"
        psutil.Process(launcher.pid).children(recursive=True)[-1].kill()
        assert launcher.wait() == -signal.SIGKILL
