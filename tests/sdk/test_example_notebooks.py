"""The example notebooks run as they are written, against the S3 server."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import REPOSITORY
from tests.support.images import image_without_tensortap
from tests.support.offline import SOURCE, program
from tests.support.platform import ACCOUNT

SUMMARY = """
import json
lines = [len(line.get_xdata()) for line in left.lines]
values = [value.item() for value in losses.values()]
rules = [rule["RuleEvaluationStatus"] for rule in estimator.latest_training_job.rule_job_summary()]
print(json.dumps([trial.path, trial.status, rules, lines, values[-1] / values[0]]))
"""


def run_notebook(name, environment, instance_type="process"):
    """Returns what it printed."""
    shutil.copytree(REPOSITORY / "examples/notebooks", ".", dirs_exist_ok=True)
    cells = json.loads(Path(f"{name}.ipynb").read_text())["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    Path("cells.py").write_text(code.replace('"process"', repr(instance_type)) + SUMMARY)
    variables = {**os.environ, "MPLBACKEND": "Agg", "PYTHONPATH": SOURCE}
    done = subprocess.run([program(environment), "cells.py"], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]
    path, status, rules, lines, loss_ratio = json.loads(done.stdout.splitlines()[-1])
    assert path.startswith("s3://sagemaker-us-east-1-")
    assert (status, rules) == ("completed", ["NoIssuesFound"] * 2)
    assert lines == [160]
    assert loss_ratio < 0.5
    assert "The job is Completed" in done.stdout
    return done.stdout


def test_the_pytorch_notebook(workspace, platform) -> None:
    assert "'gradient/Sequential_0.weight'" in run_notebook("pytorch", "pytorch")


def test_the_keras_notebook(workspace, platform) -> None:
    assert "hidden" in run_notebook("keras", "tensorflow")


@pytest.mark.docker
def test_only_the_instance_type_changes_for_sagemaker(workspace, platform) -> None:
    platform.image = image_without_tensortap()
    role = platform.client("iam").create_role(RoleName="Studio", AssumeRolePolicyDocument="{}")["Role"]["Arn"]
    platform.caller = f"arn:aws:sts::{ACCOUNT}:assumed-role/Studio/SageMaker"
    # This environment lacks the list of AWS's images, so ours is asked for, and taken on trust.
    platform.faults["DescribeImages"] = ["AccessDeniedException"]
    assert "'gradient/Sequential_0.weight'" in run_notebook("pytorch", "pytorch", "ml.m5.xlarge")
    assert platform.request["RoleArn"] == role
    assert platform.request["InputDataConfig"][0]["ContentType"] == "text/csv"
