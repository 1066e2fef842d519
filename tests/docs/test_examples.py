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
from tests.docs.pages import Page
from tests.support import REPOSITORY
from tests.support.cli import tensortap
from tests.support.images import built_image
from tests.support.offline import SOURCE, program, run_offline
from tests.support.once import once

INSTALLS = {"pip ": "The Makefile installs the same extras."}
IMAGE = "tensortap-pytorch:0.1.0"
READER = "from train import *\nfrom tensortap.trials import create_trial\nfrom torch.utils.data import DataLoader\n"
COMPLETED = "assert create_trial(estimator.latest_job_debugger_artifacts_path()).status == 'completed'"

ON_A_CLUSTER = dict.fromkeys(("srun ", "tensortap run --out "), "tests/cluster runs Slurm and torchrun on two hosts.")

HERE = [
    Page(
        "docs/clusters.md",
        "_shell('mkdir package; cp train.py package')",
        left_out={**ON_A_CLUSTER, "tensortap run -- ": "tests/cluster runs commands in another environment."},
    ),
    Page("docs/config.md", after="_shell('tensortap show s3://bucket/runs/first')"),
    Page(
        "docs/diagnosis.md",
        READER + "_shell('WITH_A_NAN=1 tensortap run --out nan train.py')\npath = 'nan'",
        "assert output.isnan().any()",
        {"trials-out/run": "trials-out/first", "s3://bucket/run": "s3://bucket/before"},
    ),
    Page("docs/diff.md", after="assert result.first_difference.step == 0"),
    Page("docs/hooks.md", READER + "accuracy = 0.5", instead={"    ...": "    step(x, y)"}),
    Page("docs/notebooks.md", READER, "assert run.trial.step_count() == 60"),
    Page("docs/profiling.md", after="assert _pathlib.Path('slow.json').exists()"),
    Page("docs/sweeps.md", after="assert list(frame['lr']) == [0.1, 0.001] and _pathlib.Path('sweep.html').exists()"),
    Page("docs/report.md", after="assert _pathlib.Path('compared.html').exists()"),
    Page(
        "docs/rules.md",
        "from tensortap.trials import create_trial",
        "import large, smdebug.rules as r\nr.invoke_rule(large.LargeGradient(create_trial('trials-out/first')), 0, 5)",
        {"https://example.com": "http://127.0.0.1:9"},
    ),
    Page("docs/secrets.md"),
    Page("docs/story.md", after="assert _pathlib.Path('blank-scan.html').exists()"),
    Page("docs/trials.md", after="assert len(norms) and len(losses) == 90"),
    Page("docs/faults.md", instead={"/tmp/tensortap-spool-1a2b": "trials-out/first", "bucket/run": "bucket/synced"}),
    Page("docs/tensorboard.md", left_out={"tensorboard ": "It is a server. tests/tensorboard_files uses its reader."}),
]
WITH_DOCKER = [
    Page("README.md", left_out={**INSTALLS, "make ": "CI runs them, with only Python and make in reach."}),
    Page(
        "docs/cli.md",
        "_shell('echo {} > debug.json')\n_shell('tensortap export trials-out/first --parquet runs/')",
    ),
    Page("docs/sdk.md", "_shell('mkdir -p src data/train; cp train.py src')", COMPLETED),
    Page(
        "docs/images.md",
        after="import docker; docker.from_env().images.build(path='.', forcerm=True)",
        instead={"pytorch/pytorch --gpus all": IMAGE},
        left_out={**INSTALLS, "tensortap build": "With no network, the tests build these images from wheels."},
    ),
]
ON_SAGEMAKER = Page(
    "docs/sagemaker.md",
    after=COMPLETED,
    instead={'"job-name"': "estimator.latest_training_job.name"},
    left_out={"pip ": "Without it, our image is used. tests/official has the package."},
)
ON_RAY = Page(
    "docs/ray.md",
    READER,
    "assert trial.status == 'completed' and len(trial.workers()) == 2",
    left_out={**INSTALLS, "tensortap run": "tests/ray runs an unedited script of Ray's."},
)
OTHER_FRAMEWORKS = {name: Page(f"docs/{name}.md", left_out=INSTALLS) for name in ("tensorflow", "mxnet")}
#: The first two only install things or start the tests. tests/official runs the last, with no network.
ELSEWHERE = {"docs/development.md", "docs/migration.md", "docs/sagemaker-sdk.md"}


@pytest.fixture
def reader(workspace, monkeypatch):
    """A reader's folder, with tensortap on the path."""
    shutil.copy(Path(__file__).with_name("train.py"), workspace)
    shutil.copytree(REPOSITORY / "examples", workspace / "examples")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    return workspace


@pytest.fixture
def after_the_quick_start(reader, s3_bucket, tmp_path_factory):
    """The README's trial, and a bucket with two copies of it and some data."""

    def quick_start(folder):
        command = ["tensortap", "run", "--out", folder / "first", "examples/digits/train.py", "--epochs", "3"]
        return subprocess.run(command, capture_output=True, text=True)

    shutil.copytree(once(tmp_path_factory, "quick-start", quick_start).folder / "first", first := "trials-out/first")
    s3 = boto3.client("s3")
    if "bucket" not in [bucket["Name"] for bucket in s3.list_buckets()["Buckets"]]:
        s3.create_bucket(Bucket="bucket")
        for name in ("before", "after"):
            tensortap("sync", first, f"s3://bucket/{name}")
        s3.put_object(Bucket="bucket", Key="data/notes.txt", Body=b"")


def follow(page, python=sys.executable):
    Path("page.py").write_text(page.program())
    done = subprocess.run([python, "-u", "page.py"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout[-6000:]
    page.assert_shown_output(done.stdout)


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.path)


def test_every_page_with_examples_is_run_and_nothing_stale_is_left_out():
    pages = [*HERE, *WITH_DOCKER, ON_SAGEMAKER, ON_RAY, *OTHER_FRAMEWORKS.values()]
    paths = [str(path.relative_to(REPOSITORY)) for path in (*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md"))]
    with_examples = {path for path in paths if any(language for language, _ in Page(path).blocks())}
    assert with_examples == {page.path for page in pages} | ELSEWHERE
    for page in pages:
        assert all(any(text.startswith(start) for _, text in page.examples()) for start in page.left_out), page.path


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


@pytest.mark.parametrize("name", OTHER_FRAMEWORKS)
def test_the_examples_for_other_frameworks_run(reader, monkeypatch, name):
    monkeypatch.setenv("PATH", f"{program(name).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", SOURCE)
    digits = load_digits()  # those environments have no scikit-learn
    np.savez("digits.npz", data=digits.data, target=digits.target)
    monkeypatch.setenv("SM_CHANNEL_TRAIN", str(reader))
    follow(OTHER_FRAMEWORKS[name], program(name))
