"""An estimator refuses a bad argument before it starts anything."""

from __future__ import annotations

import os
import re
import sys
from unittest import mock

import pytest

from tensortap.containers.images.engine import EngineError
from tensortap.core.errors import ConfigError
from tensortap.sdk import CollectionConfig, DebuggerHookConfig, Estimator, PyTorch, Rule, TensorFlow, TrainingInput
from tensortap.sdk.backends import BACKENDS
from tensortap.sdk.backends.sagemaker.defaults import load_config
from tests.support.cli import tensortap, write_script
from tests.support.jobs import leftovers

BOTH_DISTRIBUTIONS = ("torch_distributed", "multi_worker_mirrored_strategy")


@pytest.fixture(autouse=True)
def _script(workspace) -> None:
    write_script("train.py", "")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"instance_type": "lcoal"}, "Did you mean 'local'?"),
        ({"instance_type": "ml.g5.xlarge"}, "needs a role"),
        ({"instance_count": 0}, "at least 1"),
        ({"distribution": {"mpi": {"enabled": True}}}, "'mpi', which is not supported"),
        ({"distribution": {"torch_distributed": True}}, '{"enabled": True}'),
        ({"distribution": {"torch_distributed": {"enabled": True, "nproc": 2}}}, "processes_per_host"),
        ({"gpus": "both"}, "Give 'all'"),
        ({"shm_size": "plenty"}, "such as '2g'"),
        ({"checkpoint_local_path": "/ckpt"}, "needs a checkpoint_s3_uri"),
        ({"instance_count": 2}, "one host"),
        ({"hyperparameter": {"a": 1}}, "Did you mean 'hyperparameters'?"),
        ({"enable_network_isolation": True}, "does not support the argument 'enable_network_isolation'"),
        ({"git_config": {"repo": "mine"}}, "Clone it, and give its folder as source_dir"),
        ({"metric_definitions": [{"Name": "loss", "Regex": "loss"}]}, "has no group"),
        ({"metric_definitions": [{"Name": "loss", "Regex": "loss=("}]}, "is not one of Python's"),
        ({"metric_definitions": {"loss": "loss=(.+)"}}, "Give a list"),
        ({"sagemaker_session": "default"}, "Give a Session"),
        ({"distribution": {name: {"enabled": True} for name in BOTH_DISTRIBUTIONS}}, "Keep one"),
        ({"instance_type": "local", "framework_version": 2.6}, "no image for framework_version=2.6"),
        ({"arguments": "--flag"}, "Give a list"),
        ({"hyperparameters": ["--flag"]}, "must be a dict"),
        ({"max_run": 0}, "above 0"),
        ({"entry_point": "absent.py"}, "absent.py does not exist"),
        ({"source_dir": ".", "entry_point": "../elsewhere.py"}, "has no file"),
        ({"source_dir": "train.py", "entry_point": "main.py"}, "Cannot unpack"),
        ({"dependencies": ["absent"]}, "absent does not exist"),
        ({"environment": {"A=B": "1"}}, "environment cannot hold"),
        ({"output_path": "gs://bucket"}, "neither a folder nor an s3:// path"),
        ({"instance_type": "local", "framework_version": "1.13"}, "no image for framework_version='1.13'"),
        ({"instance_type": "local", "py_version": "py38"}, "'py311'"),
        ({"debugger_hook_config": {"save_interval": 1}}, "DebuggerHookConfig"),
        ({"debugger_hook_config": DebuggerHookConfig(hook_parameters={"save_intervl": 1})}, "'save_interval'?"),
        ({"debugger_hook_config": DebuggerHookConfig(collection_configs=[CollectionConfig("weight")])}, "'weights'?"),
        ({"debugger_hook_config": DebuggerHookConfig(collection_configs=["weights"])}, "CollectionConfig"),
    ],
)
def test_a_bad_argument_is_named(workspace, options, message) -> None:
    with pytest.raises(ConfigError, match=re.escape(message)):
        PyTorch(**{"entry_point": "train.py", **options}).fit()
    assert os.listdir() == ["train.py"]
    assert leftovers(workspace) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": "absent"}, "absent does not exist"),
        ({"inputs": {"../up": "."}}, "cannot name a channel"),
        ({"inputs": ["."]}, "is not a path"),
        ({"inputs": TrainingInput(".", input_mode="Pipe")}, "uses Pipe mode, which only SageMaker has"),
        ({"inputs": TrainingInput("train.py", s3_data_type="ManifestFile")}, "uses a manifest"),
        ({"job_name": "../up"}, "letters, digits and hyphens"),
        ({"experiment_config": {"a": 1}}, "does not support"),
    ],
)
def test_a_bad_argument_of_fit_is_named(options, message) -> None:
    with pytest.raises(ConfigError, match=message):
        PyTorch("train.py").fit(**options)


def test_sagemaker_arguments_that_ask_for_nothing_are_taken() -> None:
    options = {"distribution": None, "use_spot_instances": False, "disable_profiler": True, "rules": []}
    estimator = PyTorch("train.py", "2.13", "py311", role="arn", instance_type="local", **options)
    assert estimator.latest_training_job is None
    with pytest.raises(ConfigError, match="Call fit"):
        estimator.latest_job_debugger_artifacts_path()


def test_the_arguments_for_a_rules_own_instance_are_named(capfd) -> None:
    source = write_script("checks.py", "def mine(trial): pass")
    Rule.custom("mine", source=source)
    Rule.custom("mine", "image", "ml.t3.medium", source=source)
    said = "tensortap: The rule mine runs inside the job, so these have no effect: image_uri, instance_type.\n"
    assert capfd.readouterr().err == said


def test_a_sagemaker_package_that_lacks_a_library_is_explained(monkeypatch) -> None:
    write_script("site/sagemaker/core/config.py", "import absent_library")
    monkeypatch.syspath_prepend("site")
    with mock.patch.dict(sys.modules), pytest.raises(ConfigError, match="as it needs absent_library"):
        load_config()


def test_a_row_in_the_table_is_all_that_selects_a_back_end(monkeypatch) -> None:
    monkeypatch.setitem(BACKENDS, "cluster.*", ("process:ProcessBackend", "on the cluster"))
    estimator = Estimator(entry_point="train.py", instance_type="cluster.small", debugger_hook_config=False)
    estimator.fit()
    assert estimator.latest_training_job.describe()["TrainingJobStatus"] == "Completed"
    with pytest.raises(ConfigError, match="to run on the cluster"):
        Estimator(entry_point="train.py", instance_type="cluster")


def test_a_plain_estimator_needs_an_image_for_docker() -> None:
    with pytest.raises(ConfigError, match="image_uri"):
        Estimator(entry_point="train.py", instance_type="local")


def test_another_version_in_this_environment_is_pointed_out(capfd) -> None:
    PyTorch("train.py", framework_version="1.13").fit()
    assert "framework_version is '1.13', but the job runs in this environment" in capfd.readouterr().err


def test_a_framework_is_found_under_another_distributions_name(capfd, monkeypatch) -> None:
    write_script("site/tensorflow_cpu-2.19.1.dist-info/METADATA", "Name: tensorflow_cpu\nVersion: 2.19.1")
    write_script("site/tensorflow_cpu-2.19.1.dist-info/top_level.txt", "tensorflow")
    monkeypatch.syspath_prepend("site")
    for version in ("2.19", "2.18"):
        TensorFlow("train.py", framework_version=version, debugger_hook_config=False).fit()
    (line,) = (line for line in capfd.readouterr().err.splitlines() if "framework_version" in line)
    assert line.endswith("'2.18', but the job runs in this environment, which has tensorflow 2.19.1.")


def test_with_no_engine_the_process_back_end_is_named(workspace, monkeypatch) -> None:
    monkeypatch.setenv("DOCKER_HOST", f"unix://{workspace}/absent.sock")
    with pytest.raises(EngineError, match=r'No Docker engine.*instance_type="process"'):
        PyTorch("train.py", instance_type="local").fit()
    assert "No Docker engine" in tensortap("run", "--image", "any", "train.py", code=2).stderr
    assert "No Docker engine" in tensortap("build", "pytorch", code=2).stderr
    assert os.listdir() == ["train.py"]
