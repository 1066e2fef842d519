"""Our estimators beside each version of the real `sagemaker` package: its images, sessions, inputs and requests."""

import json
import os
import sys

import pytest

from tensortap.containers.contract.hosts import ONE_HOST
from tensortap.containers.instance import nccl_variables
from tests.official.conftest import SCRIPTS, extra_of, quiet_sdk
from tests.support import REPOSITORY
from tests.support.offline import BUCKET, SOURCE, program, run_offline
from tests.support.once import once

only_v2 = pytest.mark.parametrize("version", ["v2"])
only_v3 = pytest.mark.parametrize("version", ["v3"])


@pytest.fixture
def run(version, tmp_path_factory):
    def launch(folder):
        script = (program(extra_of(version)), SCRIPTS / "estimators.py", version)
        variables = {"PYTHONPATH": f"{SOURCE}{os.pathsep}{REPOSITORY}", **quiet_sdk(folder)}
        return run_offline(sys.executable, "-m", "tests.support.platform", *script, cwd=folder, s3=True, **variables)

    return once(tmp_path_factory, f"estimators-{version}", launch)


def request_of(run, name):
    """The request, less the job's name and our own channel, hyperparameter and entry point."""
    request = json.loads((run.folder / "requests.json").read_text())[name]
    request = json.loads(json.dumps(request).replace(name, "JOB"))
    request["InputDataConfig"] = {channel["ChannelName"]: channel for channel in request["InputDataConfig"]}
    request["InputDataConfig"].pop("tensortap_files", None)
    request["OutputDataConfig"]["S3OutputPath"] = request["OutputDataConfig"]["S3OutputPath"].rstrip("/")
    request["HyperParameters"].pop("tensortap_git", None)
    for member in ("ContainerEntrypoint", "ContainerArguments"):
        request["AlgorithmSpecification"].pop(member, None)
    return request


def test_the_image_is_the_one_that_the_package_picks(run):
    ours, theirs = zip(*run["images"], strict=True)
    assert ours == theirs
    assert ours[0] == "763104351884.dkr.ecr.us-east-1.amazonaws.com/pytorch-training:2.6-gpu-py312"
    assert "/pytorch-training:" in run["no version"]
    assert "-gpu-" in run["no version"]


def test_an_image_in_which_tensortap_cannot_run_is_refused_with_those_in_which_it_can(run):
    assert "tensortap supports torch>=2.3" in run["old version"]
    assert "2.3 (py311), 2.4 (py311), 2.5 (py311), 2.6 (py312)" in run["old version"]
    assert "tensortap build pytorch --framework-version 2.6 --push" in run["other Python"]
    assert "all have a Python before 3.10" in run["MXNet"]


def test_a_session_that_we_cannot_honour_starts_no_job(run):
    assert "is a PipelineSession" in run["pipeline"]
    assert "is a LocalSession" in run["local session"]
    assert "turns network isolation on" in run["isolation"]
    assert set(json.loads((run.folder / "requests.json").read_text())) - {"theirs"} == {"its-session", "its-file"}


def test_the_defaults_of_a_session_or_a_config_file_are_kept(run):
    request = request_of(run, "its-session")
    assert request == request_of(run, "its-file")
    assert request["OutputDataConfig"]["S3OutputPath"] == f"{BUCKET}/team"
    assert request["VpcConfig"] == {"Subnets": ["subnet-1"], "SecurityGroupIds": ["sg-1"]}
    assert request["ResourceConfig"]["VolumeKmsKeyId"] == "alias/volume"
    assert (run.folder / "s3/team/its-session/source/sourcedir.tar.gz").is_file()


@only_v2
def test_the_same_arguments_give_the_request_that_the_package_sends(run):
    theirs = request_of(run, "theirs")
    del theirs["ProfilerConfig"]  # it asks for the Debugger service unless told not to
    assert request_of(run, "its-session") == theirs


@only_v2
def test_each_argument_of_the_package_is_taken_with_its_default(run):
    assert len(run["defaults"]) > 50
    assert {name: error for name, error in run["defaults"].items() if error} == {}


@only_v3
def test_efa_is_turned_on_where_the_package_turns_it_on(run):
    instance_types = ["ml.g5.xlarge", *run["EFA"]["FI_PROVIDER"]]
    for variable, theirs in run["EFA"].items():
        assert [one for one in instance_types if variable in nccl_variables(one, ONE_HOST)] == theirs
