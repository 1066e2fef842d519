"""Whole jobs under the supervisor: ranks that lag, hang or die, and what is kept of a job's output."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
import termios
import time

import pytest

from tensortap.core.errors import ConfigError
from tensortap.sdk import FrameworkProfile, ProfilerConfig, ProfilerRule, PyTorch, rule_configs
from tensortap.trials import create_trial, diagnose
from tensortap.trials.profile.summary import profile
from tests.profiling.support import LOOP, eventually, marked, problems, write
from tests.support.cli import TENSORTAP, tensortap

RANKS = f"""{LOOP}
import torch.distributed as dist
dist.init_process_group("gloo")
rank = dist.get_rank()
shared = nn.parallel.DistributedDataParallel(model)
"""
TORCHRUN = sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"


def configured(folder, **config):
    (folder / "config.json").write_text(json.dumps({"HookParameters": {"hang_seconds": 2}, **config}))
    return "run", "--config", folder / "config.json", "--out", folder / "trial", "--"


def test_a_lagging_rank_and_then_a_barrier_on_one_rank_are_named_live_in_run_and_in_watch(tmp_path):
    code = """
        def extra(step):
            if rank == 1:
                time.sleep(0.1)  # lag
            if rank == 0 and step == 30:
                dist.barrier()  # here
        train(60, extra, net=shared)
    """
    script, said, watched = write(tmp_path, code, RANKS), tmp_path / "said", tmp_path / "watched"
    with (
        said.open("w") as one,
        watched.open("w") as other,
        subprocess.Popen([TENSORTAP, *configured(tmp_path), *TORCHRUN, script], stderr=one) as job,
        subprocess.Popen([TENSORTAP, "watch", tmp_path / "trial", "--interval", "1"], stdout=other) as watch,
    ):
        try:
            ranks = rf"Rank 0 is in barrier at {marked(script)}.* rank 1 is in backward at {marked(script, 'backward')}"
            for file in (said, watched):
                eventually(lambda file=file: re.search(ranks, file.read_text()))
            assert job.poll() is None  # by default it only reports
            eventually(lambda: "(standing still)" in watched.read_text())
        finally:
            job.terminate()
    assert "SIGKILL" not in said.read_text()  # a worker that is stuck outside Python still dies of SIGTERM
    assert watch.returncode == 1
    found = problems(tmp_path / "trial")
    assert found["hang"].where == f"rank 0, {marked(script)}".replace(", ", ", extra at ")
    assert found["lagging_rank"].where == f"rank 1, extra at {marked(script, 'lag')}"
    assert profile(tmp_path / "trial").workers[0]["phases"]["communication"]["seconds"] > 2


def test_a_collective_that_one_rank_alone_calls_is_blamed_and_not_its_victim(tmp_path):
    code = """
        def extra(step):
            if rank == 0 and step == 10:
                dist.all_reduce(torch.zeros(()))  # here
        train(30, extra, net=shared)
    """
    script = write(tmp_path, code, RANKS)
    tensortap(*configured(tmp_path), *TORCHRUN, script, code=1)
    first = diagnose(tmp_path / "trial").findings[0]
    if any("Segmentation" in file.read_text() for file in (tmp_path / "trial/index").glob("*stacks*")):
        # faulthandler has crashed on a running thread. The test of a fatal signal covers that.
        (tmp_path / "trial").rename(tmp_path / "cut-short")
        tensortap(*configured(tmp_path), *TORCHRUN, script, code=1)
        first = diagnose(tmp_path / "trial").findings[0]
    assert first.rule == "collectives_differ"
    assert f"rank 0 was in all_reduce at {marked(script)}" in first.message
    assert "SIGABRT" in first.to_json()["message"]
    assert "Connection reset" not in first.to_json()["message"]


def test_a_rule_stops_a_hung_job_and_our_own_kill_is_said_to_be_ours(tmp_path):
    code = "import signal\nsignal.signal(signal.SIGTERM, signal.SIG_IGN)\ntrain(3)\ntime.sleep(500)  # here"
    script = write(tmp_path, code)
    rules = [{"RuleConfigurationName": "hang", "Actions": ["stop"]}]
    variables = {**os.environ, "TENSORTAP_STOP_GRACE": "1"}
    tensortap(*configured(tmp_path, Rules=rules), script, code=137, env=variables)
    trial = create_trial(tmp_path / "trial")
    assert trial.status == "stopped"
    assert re.fullmatch("Stopped by the rule hang. .* SIGKILL, which tensortap sent .*", trial.status_reason)
    assert problems(trial)["hang"].where == marked(script)


def test_a_held_gil_is_named_with_its_call_undisturbed_and_a_suspended_job_is_left_alone(tmp_path):
    code = """
        import ctypes, signal
        def extra(step):
            if step == 200:  # late enough for the pause not to pass for the job's rhythm
                print(os.getpid(), flush=True)
                os.kill(os.getpid(), signal.SIGSTOP)
            if step == 209:
                print(ctypes.PyDLL(None).sleep(300))  # here
        train(220, extra)
    """
    script, said = write(tmp_path, code), tmp_path / "said"
    command = [TENSORTAP, *configured(tmp_path), script]
    with said.open("w") as file, subprocess.Popen(command, stdout=subprocess.PIPE, stderr=file) as job:
        worker = int(job.stdout.readline())
        try:
            time.sleep(6)
            assert [file.read_text() for file in (tmp_path / "trial/index").glob("*stacks*")] == [""]
            os.kill(worker, signal.SIGCONT)
            eventually(lambda: "holds the GIL" in said.read_text())
            assert problems(tmp_path / "trial")["hang"].where == f"extra at {marked(script)}"
        finally:
            os.kill(worker, signal.SIGKILL)
        assert job.stdout.read() == b""


def test_a_rank_that_held_the_gil_is_still_blamed_after_the_job_is_stopped(tmp_path):
    code = """
        import re
        def extra(step):
            if rank == 1 and step == 9:
                re.compile("(a+)+b").match("a" * 99)  # here
        train(20, extra, net=shared)
    """
    script = write(tmp_path, code, RANKS)
    rules = [{"RuleConfigurationName": "hang", "Actions": ["stop"]}]
    command = [TENSORTAP, *configured(tmp_path, Rules=rules), *TORCHRUN, script]
    assert "hangs at step 9:" in subprocess.run(command, capture_output=True, text=True, timeout=120).stderr
    finding = problems(tmp_path / "trial")["hang"]
    assert (finding.step, finding.where) == (9, f"rank 1, extra at {marked(script)}")
    assert "holds the GIL" in finding.message


def test_a_fatal_signal_is_placed_and_the_last_output_is_kept_without_secrets(tmp_path):
    code = """
        import ctypes
        def extra(step):
            print("step", step, "as", sys.argv[2], flush=True)
            if step == 40:
                ctypes.string_at(0)  # here
        train(50, extra)
    """
    script = write(tmp_path, code)
    run = tensortap(*configured(tmp_path), script, "--password", "hunter2-hunter2", code=139)
    assert run.stdout == "".join(f"step {step} as hunter2-hunter2\n" for step in range(41))
    trial = create_trial(tmp_path / "trial")
    assert "step 39 as [redacted]\nstep 40 as [redacted]" in trial.last_output
    (ending,) = (one for one in diagnose(trial).findings if one.rule == "run_ended_badly")
    assert f"died of SIGSEGV in extra at {marked(script)}" in ending.message
    assert ending.message.endswith("step 40 as [redacted]")
    assert not any(b"hunter2" in file.read_bytes() for file in (tmp_path / "trial").rglob("*") if file.is_file())

    (dump,) = (tmp_path / "trial/index").glob("*stacks*")
    cut_short = dump.read_text().replace("Segmentation fault", "Aborted").partition("Current thread")[0]
    dump.write_text(f"{cut_short}Fatal Python error: Segmentation fault\n")
    (ending,) = (one for one in diagnose(tmp_path / "trial").findings if one.rule == "run_ended_badly")
    assert ("It died of SIGABRT." in ending.message, ending.where) == (True, "")


def test_on_a_terminal_the_script_finds_one_of_the_same_size_and_its_output_keeps_its_order(tmp_path):
    code = "print(sys.stdout.isatty(), sys.stderr.isatty(), *os.get_terminal_size())\n"
    code += "for n in range(200): print(n, file=(sys.stdout, sys.stderr)[n % 2])\nsys.exit(3)"
    script = write(tmp_path, code, "import os, sys\n")
    master, slave = pty.openpty()
    termios.tcsetwinsize(slave, (33, 111))
    with subprocess.Popen([TENSORTAP, *configured(tmp_path), script], stdin=slave, stdout=slave, stderr=slave):
        os.close(slave)
        shown = b""
        with open(master, "rb", buffering=0) as terminal, pytest.raises(OSError, match="Input/output"):  # noqa: PT012
            while True:
                shown += terminal.read(4096)
    assert "True True 111 33\r\n" + "".join(f"{n}\r\n" for n in range(200)) in shown.decode()
    assert create_trial(tmp_path / "trial").last_output.endswith("198\n199")


def test_a_process_left_in_the_background_goes_on_writing_and_a_closed_pipe_reaches_the_script(tmp_path):
    late = f"(while [ ! -e {tmp_path}/go ]; do sleep 0.1; done; echo late) &"
    with (tmp_path / "out").open("w") as out:
        subprocess.run([TENSORTAP, *configured(tmp_path), "sh", "-c", late], stdout=out, check=True)
    (tmp_path / "go").touch()
    assert eventually((tmp_path / "out").read_text) == "late\n"
    with subprocess.Popen([TENSORTAP, *configured(tmp_path), "yes"], stdout=subprocess.PIPE) as job:
        assert job.stdout.readline() == b"y\n"
    assert job.returncode == 128 + 13


def test_sagemakers_profiler_arguments_and_rules(tmp_path):
    code = """
        class Rows(torch.utils.data.TensorDataset):
            def __getitem__(self, index):
                return time.sleep(0.02) or super().__getitem__(index)  # here
        train(30, batches=DataLoader(Rows(X, Y), 4))
    """
    script = write(tmp_path, code)
    configs = (
        rule_configs.ProfilerReport(StepOutlier_n_outliers=20),
        rule_configs.Dataloader(),
        rule_configs.MaxInitializationTime(),
        rule_configs.LowGPUUtilization(),
    )
    estimator = PyTorch(
        entry_point=script,
        output_path=tmp_path / "out",
        debugger_hook_config=False,
        profiler_config=ProfilerConfig(None, 100, FrameworkProfile(start_step=2, num_steps=2)),
        rules=[ProfilerRule.sagemaker(config) for config in configs],
    )
    began = time.time()
    estimator.fit()
    statuses = {one["RuleConfigurationName"]: one for one in estimator.latest_training_job.rule_job_summary()}
    assert {name: one["RuleEvaluationStatus"] for name, one in statuses.items()} == {
        "ProfilerReport": "IssuesFound",
        "Dataloader": "IssuesFound",
        "MaxInitializationTime": "NoIssuesFound",
        "LowGPUUtilization": "Error",
    }
    assert "no NVIDIA GPU" in statuses["LowGPUUtilization"]["StatusDetails"]
    trial = create_trial(estimator.latest_job_profiler_artifacts_path())
    assert marked(script) in problems(trial)["slow_data_loading"].where
    (trace,) = os.scandir(f"{trial.path}/tensorboard/profile")
    assert trace.stat().st_mtime > began
    with pytest.raises(ConfigError, match="no parameter 'patients'"):
        rule_configs.ProfilerReport(BatchSize_patients=3)
