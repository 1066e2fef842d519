"""Windows is simulated by taking away what it lacks."""

import subprocess
import sys

from tests.support.cli import write_script
from tests.support.platform import ROLE
from tests.support.recording import record_sample

SCRIPT = """
import os, signal, socket, sys
import boto3, docker, matplotlib.pyplot, pandas, plotly, rich.console, typer  # these do work there

for name in "fork register_at_fork getuid geteuid getgid getgroups killpg setpgid nice sysconf pread writev".split():
    delattr(os, name)
for name in "O_NONBLOCK O_DIRECT WNOHANG sched_getaffinity statvfs".split():
    delattr(os, name)
for name in dir(signal):
    if name.startswith("SIG") and name[3:] not in "ABRT FPE ILL INT SEGV TERM _DFL _IGN".split():
        delattr(signal, name)
del socket.AF_UNIX
sys.modules.update(dict.fromkeys("fcntl termios tty pty pwd grp resource".split()))

import tensortap.sdk, tensortap.trials
from tensortap.sdk.cli import main

options = {"instance_type": "ml.m5.xlarge", "image_uri": "registry/image", "source_dir": "src"}
estimator = tensortap.sdk.PyTorch("train.py", role=sys.argv[1], output_path=sys.argv[2], **options)
estimator.fit("src", wait=False)
estimator.latest_training_job.stop()
print(tensortap.trials.create_trial("trial").tensor("loss").value(1))
for arguments in (["diagnose", "trial"], ["report", "trial", "--out", "report.html"], ["run", "train.py"]):
    sys.platform = "win32" if arguments[0] == "run" else sys.platform
    sys.argv[1:] = arguments
    try:
        main()
    except SystemExit:
        pass
"""


def test_reading_reports_and_sagemaker_jobs_need_nothing_that_windows_lacks(workspace, platform, s3_bucket):
    write_script("src/train.py", "")
    record_sample(workspace / "trial")
    command = [sys.executable, "-c", SCRIPT, ROLE, s3_bucket]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert [job.stopping.is_set() for job in platform.jobs.values()] == [True]
    assert float(result.stdout.split("\n")[0].strip("[]")) == 0.5
    assert "</html>" in (workspace / "report.html").read_text()
    assert "On Windows, use it in WSL" in result.stderr
