"""What a script gets from a job and what the job leaves, on both back ends."""

from __future__ import annotations

import io
import json
import os
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import boto3
import pytest

from tensortap.core.errors import ConfigError, StoreError
from tensortap.core.stores import open_store
from tensortap.sdk import DebuggerHookConfig, Estimator
from tensortap.trials import create_trial
from tests.support.cli import write_script
from tests.support.jobs import archive, leftovers, trial_of

REPORT = """
    import glob, json, os, sys

    channels = {
        name: {
            os.path.relpath(path, folder): open(path).read()
            for path in glob.glob(folder + "/**", recursive=True) if os.path.isfile(path)
        }
        for name, folder in json.loads(os.environ["SM_TRAINING_ENV"])["channel_input_dirs"].items()
    }
    report = {"argv": sys.argv[1:], "env": dict(os.environ), "channels": channels, "code": sorted(os.listdir())}
    report["config"] = "TENSORTAP_CONFIG" in os.environ and json.load(open(os.environ["TENSORTAP_CONFIG"]))
    json.dump(report, open(os.environ["SM_MODEL_DIR"] + "/report.json", "w"))
    open(os.environ["SM_OUTPUT_DATA_DIR"] + "/notes.txt", "w").write("noted")
    print("to stdout" + chr(10), end="")  # one write each, or the two streams may interleave
    print("to stderr" + chr(10), end="", file=sys.stderr)
"""


def report_of(estimator: Estimator) -> dict:
    return json.loads(archive(estimator.model_data)["report.json"])


def test_hyperparameters_and_arguments_arrive_unchanged(estimator_for) -> None:
    texts = ["a b", "it's", '{"k": 1}', "$HOME", "*", "007", "", "`id`; é\n", "-x", "true", "1e3"]
    given = {f"text-{number:02d}": text for number, text in enumerate(texts)}
    typed = {"z0": 0.1, "z1": True, "z2": [1, 2], "z3": {"k": 1}, "z4": Path("/a")}
    estimator = estimator_for(REPORT, hyperparameters={**typed, **given}, arguments=["data dir", "--flag", 3])
    estimator.fit()

    report = report_of(estimator)
    expected = ["data dir", "--flag", "3", *(part for name, text in given.items() for part in (f"--{name}", text))]
    expected += ["--z0", "0.1", "--z1", "True", "--z2", "[1, 2]", "--z3", '{"k": 1}', "--z4", "/a"]
    assert report["argv"] == expected
    assert json.loads(report["env"]["SM_HPS"]) == {**given, **typed, "z4": "/a"}
    assert report["env"]["SM_HP_TEXT_05"] == "007"


def test_a_local_job_needs_nothing_from_aws(estimator_for, workspace, monkeypatch, capfd) -> None:
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_DEFAULT_REGION"):
        monkeypatch.delenv(name)  # the endpoint is still a closed port, so a call would fail the job
    write_script("my data/deep/a.txt", "A")
    write_script("b.csv", "B")
    write_script("lib/helper/__init__.py", "")
    for path in ("src/util.py", "src/.git/HEAD", "src/env/pyvenv.cfg"):
        write_script(path, "")
    estimator = estimator_for(
        "\n    import helper, util" + REPORT,
        entry_point="bin/train.py",
        source_dir="src",
        dependencies=["lib/helper"],
        environment={"GREETING": "a $b"},
        base_job_name="my job",
        role="ignored",
    )
    estimator.fit({"train": "my data", "test-set": f"file://{workspace}/b.csv"})

    report, job = report_of(estimator), estimator.latest_training_job
    assert report["channels"] == {"train": {"deep/a.txt": "A"}, "test-set": {"b.csv": "B"}}
    assert report["env"]["SM_CHANNEL_TEST_SET"].endswith("/input/data/test-set")
    assert (report["env"]["GREETING"], report["env"]["TRAINING_JOB_NAME"]) == ("a $b", job.name)
    assert set(report["code"]) - {"__pycache__"} == {"bin", "helper", "util.py"}
    assert job.name.startswith("my-job-")
    assert job.describe()["TrainingJobStatus"] == "Completed"
    assert estimator.model_data == str(workspace / "trials-out" / job.name / "output" / "model.tar.gz")
    assert archive(estimator.model_data, "output.tar.gz") == {"data/notes.txt": b"noted", "success": b""}

    log = capfd.readouterr().out
    assert "to stdout\n" in log
    assert "to stderr\n" in log
    assert "Nothing captured" in log
    assert trial_of(estimator).status == "completed"
    assert Path("my data/deep/a.txt").read_text() == "A"
    assert leftovers(workspace) == []


def test_everything_can_be_on_s3_and_no_secret_is_stored(estimator_for, workspace, s3_bucket) -> None:
    store, packed = open_store(s3_bucket), io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        tar.add(write_script("main.py", REPORT), "main.py")
    for key, data in {"code.tar.gz": packed.getvalue(), "data/deep/a": b"A", "data2/x": b"X", "one.csv": b"1"}.items():
        store.put(key, data)
    estimator = estimator_for(
        None,
        entry_point="main.py",
        source_dir=f"{s3_bucket}/code.tar.gz",
        hyperparameters={"hf_token": "very-secret-value", "max_tokens": 7},
        output_path=f"{s3_bucket}/models",
        debugger_hook_config=DebuggerHookConfig(f"{s3_bucket}/runs/", hook_parameters={"save_interval": 5}),
    )
    estimator.fit({"train": f"{s3_bucket}/data", "test": f"{s3_bucket}/one.csv"}, job_name="first")

    report = report_of(estimator)
    assert report["channels"] == {"train": {"deep/a": "A"}, "test": {"one.csv": "1"}}
    assert "S3OutputPath" not in report["config"]
    assert report["config"]["HookParameters"] == {"save_interval": 5}
    assert estimator.model_data == f"{s3_bucket}/models/first/output/model.tar.gz"
    assert estimator.latest_job_debugger_artifacts_path() == f"{s3_bucket}/runs/first/debug-output"
    assert create_trial(f"{s3_bucket}/runs/first/debug-output").status == "completed"
    stored = b"".join(store.read(key) for key in [*store.list("runs"), "models/first/output/log.txt"])
    assert b'"max_tokens": 7' in stored
    assert b"very-secret-value" not in stored
    assert os.environ["AWS_SECRET_ACCESS_KEY"].encode() not in stored
    assert leftovers(workspace) == []

    with pytest.raises(ConfigError, match="Choose another job_name"):
        estimator.fit(job_name="first")


@pytest.mark.parametrize("kind", ["keys", "profile"])
def test_s3_is_reached_with_the_sessions_credentials(estimator_for, s3_bucket, monkeypatch, capfd, kind) -> None:
    open_store(s3_bucket).put("one.csv", b"1")
    keys = {name.lower(): os.environ[name] for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")}
    profile = "\n".join(["[team]", *(f"{name} = {key}" for name, key in keys.items())])
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.path.abspath(write_script("credentials", profile)))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    session = boto3.Session(**keys) if kind == "keys" else boto3.Session(profile_name="team")
    estimator = estimator_for(REPORT, output_path=s3_bucket, sagemaker_session=session)
    estimator.fit(f"{s3_bucket}/one.csv")
    assert report_of(estimator)["channels"] == {"training": {"one.csv": "1"}}
    assert trial_of(estimator).status == "completed"
    assert "no AWS credentials" not in capfd.readouterr().err


def test_a_bucket_that_cannot_be_written_stops_the_job_from_starting(estimator_for, workspace, s3_bucket) -> None:
    estimator = estimator_for(REPORT, debugger_hook_config=DebuggerHookConfig(f"{s3_bucket}-absent/runs"))
    with pytest.raises(StoreError, match="NoSuchBucket"):
        estimator.fit()
    with pytest.raises(ConfigError, match="There is nothing at"):
        estimator_for(REPORT).fit(f"{s3_bucket}/no-data")
    assert estimator.latest_training_job is None
    assert leftovers(workspace) == []


def test_recording_can_be_turned_off(estimator_for, capfd) -> None:
    estimator = estimator_for(REPORT, debugger_hook_config=False)
    estimator.fit(".", logs=False)
    report = report_of(estimator)
    assert report["config"] is False
    assert list(report["channels"]) == ["training"]
    assert estimator.latest_job_debugger_artifacts_path() is None
    assert os.listdir(Path(estimator.model_data).parents[1]) == ["output"]
    assert capfd.readouterr().out == ""


def test_requirements_are_installed_for_the_job_alone(estimator_for, capfd) -> None:
    write_script("src/requirements.txt", "--no-index\nnumpy\n./extra_for_test-1.0-py3-none-any.whl\n")
    with zipfile.ZipFile("src/extra_for_test-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("extra_for_test.py", "ANSWER = 42")
        info = "extra_for_test-1.0.dist-info"
        wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: extra-for-test\nVersion: 1.0\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")
    write_script(
        "src/train.py",
        """
        import sys, extra_for_test, numpy
        print("answer", extra_for_test.ANSWER, "injected", "tensortap.injector.startup" in sys.modules, sys.argv[1:])
        """,
    )
    estimator_for('python train.py "$@"', entry_point="go.sh", source_dir="src", arguments=["a b"]).fit()
    assert "answer 42 injected True ['a b']" in capfd.readouterr().out
    assert subprocess.run([sys.executable, "-c", "import extra_for_test"], capture_output=True, timeout=60).returncode


def test_ten_megabytes_of_progress_bars_do_not_hang(estimator_for, capfd) -> None:
    estimator_for("import sys\nfor _ in range(100_000): sys.stderr.write('\\r' + '█' * 33)").fit()
    assert capfd.readouterr().out.count("█") == 3_300_000


@pytest.mark.parametrize("on_s3", [False, True], ids=["folder", "s3"])
def test_a_job_for_sagemaker_runs_here_and_resumes_from_its_checkpoints(estimator_for, s3_bucket, on_s3) -> None:
    code = "import os; open(os.environ['SM_CHECKPOINT_DIR'] + '/count', 'a').write('1')"
    place = f"{s3_bucket}/checkpoints" if on_s3 else "checkpoints"
    open_store(place).put("count", b"0")
    cloud = {"use_spot_instances": True, "tags": {"a": "b"}, "subnets": ["subnet-1"], "volume_size": 100}
    estimator_for(code, checkpoint_s3_uri=place, checkpoint_local_path="/ckpt", **cloud).fit()
    assert open_store(place).read("count") == b"01"
