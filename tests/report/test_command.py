import boto3
import pytest

from tests.report.support import Content
from tests.support.cli import tensortap, tensortap_json
from tests.support.recording import record_sample


def test_the_default_name_is_the_trials(workspace):
    record_sample(workspace / "runs" / "my run")
    assert f"Wrote {workspace}/my_run-report.html" in tensortap("report", "runs/my run/").stdout
    assert Content((workspace / "my_run-report.html").read_bytes()).curve("loss", "value")[1] == 0.5


def test_two_trials_as_json_from_s3_and_to_it(s3_bucket, workspace):
    record_sample(f"{s3_bucket}/a")
    record_sample(workspace / "b")
    said = tensortap_json("report", f"{s3_bucket}/a", "b", "--out", f"{s3_bucket}/out/both.html")
    stored = boto3.client("s3").get_object(Bucket=s3_bucket.removeprefix("s3://"), Key="out/both.html")["Body"].read()
    assert (said["path"], said["bytes"]) == (f"{s3_bucket}/out/both.html", len(stored))
    assert [(one["path"], one["status"]) for one in said["trials"]] == [
        (f"{s3_bucket}/a", "completed"),
        (str(workspace / "b"), "completed"),
    ]
    assert (said["diff"]["verdict"], Content(stored).curve("loss", "value", 2)[1]) == ("same", 0.5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "nowhere"], "There is no trial at"),
        (["run", "report.html"], "put --out before it"),
        (["run", "--out", "file/report.html"], "Cannot write"),
    ],
)
def test_bad_usage(workspace, arguments, message):
    record_sample(workspace / "run")
    (workspace / "file").touch()
    assert message in tensortap("report", *arguments, code=2).stderr
    assert sorted(path.name for path in workspace.iterdir()) == ["file", "run"]
