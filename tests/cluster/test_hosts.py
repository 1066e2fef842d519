"""Each host or task runs its own `tensortap run --out SAME`."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tensortap.containers import run
from tensortap.containers.cluster import find_hosts
from tensortap.core.modes import ModeKeys
from tensortap.trials import create_trial
from tests.cluster.machines import slurm, two_machines
from tests.support.cli import TENSORTAP, write_script
from tests.support.jobs import DDP_SCRIPT
from tests.support.s3 import free_ports

pytestmark = pytest.mark.usefixtures("workspace")
VERDICT = "See the trial with"
POINTER = "first host gives the verdict"


@pytest.fixture(scope="module")
def machines():
    with two_machines() as made:
        yield made


@pytest.fixture(autouse=True)
def script(workspace, monkeypatch):
    shutil.copy(DDP_SCRIPT, "train.py")
    for name, value in {"SM_MODEL_DIR": str(workspace), "GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": "1"}.items():
        monkeypatch.setenv(name, value)


def start(command, **variables):
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(command, env={**os.environ, **variables}, text=True, **streams)


def outputs(processes):
    try:
        return [process.communicate(timeout=400)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()


def check_losses(path, ranks):
    trial = create_trial(path)
    assert (trial.attempts, trial.workers()) == (1, [f"worker_{rank}" for rank in range(ranks)])
    for rank, worker in enumerate(trial.workers()):
        _, losses = trial.tensor("mse_loss_output_0").series("value", ModeKeys.TRAIN, worker=worker)
        assert losses.tolist() == json.loads(Path(f"ranks/{rank}").read_text())["losses"]
    return trial


def test_torchrun_on_two_nodes_that_are_given_their_ranks_only_when_they_meet(machines) -> None:
    """Nothing that tensortap sees at the start says that there is another node."""
    meeting = f"--nnodes 2 --rdzv-backend c10d --rdzv-endpoint {machines[0].address}:29400"
    script = write_script("launch.sh", f'{sys.executable} -m torch.distributed.run {meeting} "$@" train.py')
    processes = []
    for one in machines:
        options = ["--local-addr", one.address, "--rdzv-conf", f"is_host={int(one is machines[0])}"]
        processes.append(start(one.command(TENSORTAP, "run", "--out", "trial", script, *options)))
    said = outputs(processes)

    assert [process.returncode for process in processes] == [0, 0], said
    assert check_losses("trial", 2).status == "completed"
    first = int(json.loads(Path("ranks/0").read_text())["host"].removeprefix("node"))
    assert (VERDICT in said[first], POINTER in said[first]) == (True, False)
    assert (VERDICT in said[1 - first], POINTER in said[1 - first]) == (False, True)


def test_under_slurm_the_job_fails_with_the_words_of_the_task_to_blame(machines, tmp_path) -> None:
    task = f"RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS exec {sys.executable} train.py --fault raise"
    (tmp_path / "slurm").mkdir()
    with slurm(machines, tmp_path / "slurm") as variables:
        srun = ["srun", "--nodes=2", "--ntasks=2", "--label", TENSORTAP, "run", "--out", "trial"]
        command = machines[0].command(*srun, write_script("task.sh", task))
        (said,) = outputs([start(command, **variables, MASTER_ADDR=machines[0].address, MASTER_PORT="29500")])

    trial = create_trial("trial")
    assert (trial.attempts, trial.workers(), trial.status) == (1, ["worker_0", "worker_1"], "failed"), said
    assert trial.status_reason == "task.sh (task 1, on node1) exited with code 1. ValueError: x"
    assert [line[:2] for line in said.splitlines() if VERDICT in line] == ["0:"]


def test_in_an_indexed_job_on_s3_one_host_evaluates_the_rule_and_all_stop(s3_bucket) -> None:
    write_script(
        "checks.py",
        """
        def both(trial):
            return len(trial.workers()) == 2 and len(trial.tensor("mse_loss_output_0").workers(5)) == 2
        """,
    )
    rule = {"RuleConfigurationName": "both", "Source": "checks.py", "Actions": ["stop"]}
    config = write_script("config.json", json.dumps({"S3OutputPath": f"{s3_bucket}/run", "Rules": [rule]}))
    task = f"RANK=$JOB_COMPLETION_INDEX WORLD_SIZE=2 exec {sys.executable} train.py --steps 5000"
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_ports(1)[0]), "GLOO_SOCKET_IFNAME": "lo"}
    command = [TENSORTAP, "run", "--config", config, write_script("task.sh", task)]
    said = outputs([start(command, JOB_COMPLETION_INDEX=index, **meeting) for index in "01"])

    assert check_losses(f"{s3_bucket}/run", 2).status == "stopped", said
    assert [json.loads(Path(f"ranks/{rank}").read_text())["stopped"] for rank in range(2)] == [True, True]
    assert [("The rule both fired" in text, VERDICT in text) for text in said] == [(True, True), (False, False)]


def test_a_task_with_a_trial_of_its_own_evaluates_the_rules_and_gives_the_verdict(monkeypatch, capfd) -> None:
    monkeypatch.setattr(run, "_FIRST_HOST_SECONDS", 0)
    monkeypatch.setenv("SLURM_PROCID", "3")
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "8")
    rule = {"RuleConfigurationName": "exploding", "RuleParameters": {"rule_to_invoke": "ExplodingTensor"}}
    plan = run.RunPlan("job", ["true"], {"Rules": [rule]}, os.path.abspath("third"), None, may_be_shared=True)
    assert run.supervise(plan).gives_verdict
    assert "The rule exploding could not run. Nothing captured." in capfd.readouterr().err


def test_tasks_that_run_one_after_the_other_are_one_trial_and_the_last_gives_a_verdict(monkeypatch) -> None:
    for index in "01":
        monkeypatch.setenv("JOB_COMPLETION_INDEX", index)
        plan = run.RunPlan(f"job-{index}", ["true"], {}, os.path.abspath("trial"), None, may_be_shared=True)
        assert run.supervise(plan).gives_verdict
    assert create_trial("trial").attempts == 1


@pytest.mark.parametrize(
    ("command", "variables", "expected"),
    [
        ("train.py", {}, (0, 1)),
        ("train.py", {"SLURM_PROCID": "2", "SLURM_STEP_NUM_TASKS": "4", "SLURM_NTASKS": "8"}, (2, 4)),
        ("train.py", {"RANK": "5", "WORLD_SIZE": "8", "SLURM_PROCID": "1", "SLURM_NTASKS": "2"}, (5, 8)),
        ("train.py", {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2"}, (1, 2)),
        ("torchrun t.py", {"PET_NODE_RANK": "1", "PET_NNODES": "2", "RANK": "1", "WORLD_SIZE": "16"}, (1, 2)),
        ("train.py", {"JOB_COMPLETION_INDEX": "3"}, (3, 0)),
        ("torchrun --nnodes=3 --node_rank 2 t.py", {}, (2, 3)),
        ("accelerate launch --num_machines 2 --machine_rank 1 t.py", {}, (1, 2)),
        ("torchrun --nnodes 12:16 --node-rank 0 t.py", {}, (0, 1)),
        ("train.py", {"RANK": "-1", "WORLD_SIZE": "2"}, (0, 1)),
        ("train.py", {"RANK": "2", "WORLD_SIZE": "2"}, (0, 1)),
    ],
)
def test_a_task_finds_its_place(command, variables, expected) -> None:
    stream = find_hosts(command.split(), variables).new_stream("job")
    assert (stream.rank, stream.size) == expected
