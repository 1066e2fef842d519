"""Runs the examples in the README and in docs/, as they are written there."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import boto3
import numpy as np
import pytest
from sklearn.datasets import load_digits

from tensortap.containers.images.engine import connect
from tensortap.trials import create_trial
from tests.docs.pages import Page
from tests.support import REPOSITORY
from tests.support.images import built_image
from tests.support.offline import SOURCE, program, run_offline
from tests.support.once import once

INSTALLS = {"pip ": "The Makefile installs the same extras."}
IMAGE = "tensortap-pytorch:0.1.0"
READER = "from train import *\nfrom tensortap.trials import create_trial\nfrom torch.utils.data import DataLoader\n"
COMPLETED = "assert create_trial(estimator.latest_job_debugger_artifacts_path()).status == 'completed'"

README = Page("README.md", left_out={**INSTALLS, "make ": "CI runs them, with only Python and make in reach."})
HERE = [
    Page("docs/nan.md", "from examples.blank_scan.train import Net\nmodel = Net(0.0)"),
    Page("docs/learning.md", after="assert _pathlib.Path('compared.html').exists()"),
    Page("docs/profiling.md", after="assert _pathlib.Path('slow.json').exists()"),
    Page("docs/migration.md", READER),
    Page(
        "docs/running.md",
        READER + "_shell('mkdir package; cp train.py package; echo {} > debug.json')",
        "assert run.trial.step_count() == create_trial('s3://bucket/run').step_count() == 60",
        left_out={"srun ": "tests/cluster runs Slurm on two hosts."},
    ),
    Page("docs/config.md", after="_shell('tensortap show s3://bucket/runs/first')"),
    Page("docs/trials.md", after="assert len(norms) and list(_pathlib.Path('runs').glob('*.parquet'))"),
    Page(
        "docs/rules.md",
        after="import checks, tensortap.trials as t\n"
        "found = t.diagnose('trials-out/first', rules=[checks.heavy])\n"
        "assert 'heavy' not in [skipped.rule for skipped in found.skipped]",
        instead={"https://example.com": "http://127.0.0.1:9"},
    ),
]
WITH_DOCKER = [
    Page("docs/sdk.md", "from tensortap.trials import create_trial", COMPLETED),
    Page(
        "docs/images.md",
        instead={"pytorch/pytorch --gpus all": IMAGE},
        left_out={**INSTALLS, "tensortap build": "With no network, the tests build these images from wheels."},
    ),
]
ON_SAGEMAKER = Page(
    "docs/sagemaker.md",
    after=COMPLETED,
    left_out={"from tensortap.sdk import DebuggerHookConfig": "tests/official runs it, with AWS's SDK."},
)
ON_RAY = Page("docs/ray.md", READER, "assert trial.status == 'completed' and len(trial.workers()) == 2")
#: Each environment's section of the page on frameworks.
FRAMEWORKS = {
    environment: Page("docs/frameworks.md", section=section)
    for environment, section in {
        "tensorflow": "TensorFlow and Keras",
        "jax": "JAX",
        "boosting": "XGBoost and LightGBM",
        "mxnet": "MXNet",
    }.items()
}
#: Its commands start the tests.
NOT_RUN = {"CONTRIBUTING.md"}


@pytest.fixture
def reader(workspace, monkeypatch):
    """A reader's folder, with tensortap on the path."""
    shutil.copy(Path(__file__).with_name("train.py"), workspace)
    shutil.copytree(REPOSITORY / "examples", workspace / "examples")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    return workspace


@pytest.fixture
def quick_start(reader, tmp_path_factory):
    """Follows the README once, and gives each reader its trial."""

    def follow_the_readme(folder):
        done = follow(README)
        shutil.copytree("trials-out", folder / "trials-out")
        return done

    kept = once(tmp_path_factory, "quick-start", follow_the_readme).folder
    shutil.copytree(kept / "trials-out", "trials-out", dirs_exist_ok=True)


@pytest.fixture
def after_the_quick_start(quick_start, s3_bucket):
    """The README's trial, and a bucket with some data."""
    s3 = boto3.client("s3")
    if "bucket" not in [bucket["Name"] for bucket in s3.list_buckets()["Buckets"]]:
        s3.create_bucket(Bucket="bucket")
    s3.put_object(Bucket="bucket", Key="data/notes.txt", Body=b"")


def follow(page, python=sys.executable):
    Path("page.py").write_text(page.program())
    done = subprocess.run([python, "-u", "page.py"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout[-6000:]
    page.assert_shown_output(done.stdout)
    return done


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.path)


def test_every_page_with_examples_is_run_and_nothing_stale_is_left_out():
    pages = [README, *HERE, *WITH_DOCKER, ON_SAGEMAKER, ON_RAY, *FRAMEWORKS.values()]
    paths = [str(path.relative_to(REPOSITORY)) for path in (*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md"))]
    shown = {(path, block) for path in set(paths) - NOT_RUN for block in Page(path).blocks() if block[0]}
    assert shown == {(page.path, block) for page in pages for block in page.blocks() if block[0]}
    for page in pages:
        assert all(any(text.startswith(start) for _, text in page.examples()) for start in page.left_out), page.path


def test_the_readme_finds_its_bug(quick_start):
    assert create_trial("trials-out/first").incident().layer == "standardize"


@each(HERE)
def test_the_examples_run(after_the_quick_start, page):
    follow(page)


@pytest.mark.docker
@each(WITH_DOCKER)
def test_the_examples_with_containers_run(after_the_quick_start, page):
    image = built_image("pytorch")
    with connect() as client:
        client.api.tag(image, IMAGE)
    follow(page)


@pytest.mark.docker
def test_the_examples_for_sagemaker_run(after_the_quick_start, platform):
    platform.image, ecr = built_image("pytorch"), platform.client("ecr")
    platform.client("iam").create_role(RoleName="MyTrainingRole", AssumeRolePolicyDocument="{}")
    ecr.create_repository(repositoryName="tensortap-pytorch")
    manifest = {"mediaType": "application/vnd.docker.distribution.manifest.v2+json"}
    ecr.put_image(repositoryName="tensortap-pytorch", imageTag="0.1.0-2.6-py312", imageManifest=json.dumps(manifest))
    follow(ON_SAGEMAKER)


def test_the_example_for_ray_runs(reader):
    Path("page.py").write_text(ON_RAY.program())
    done = run_offline(program("ray"), "page.py", cwd=reader, RAY_USAGE_STATS_ENABLED="0")
    assert done.returncode == 0, done.stderr[-6000:]


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_the_examples_for_other_frameworks_run(reader, monkeypatch, name):
    monkeypatch.setenv("PATH", f"{program(name).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", SOURCE)
    digits = load_digits()  # some of those environments have no scikit-learn
    np.savez("digits.npz", data=digits.data, target=digits.target)
    monkeypatch.setenv("SM_CHANNEL_TRAIN", str(reader))
    follow(FRAMEWORKS[name], program(name))
