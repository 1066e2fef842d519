"""`TensorBoardOutputConfig` on an estimator."""

import pytest

from tensortap.core.errors import ConfigError
from tensortap.sdk import Estimator, TensorBoardOutputConfig
from tests.support.cli import write_script
from tests.tensorboard_files.reading import download, points, read_back

SCRIPT = """
    import json, os, pathlib, torch
    told = json.loads(pathlib.Path(os.environ["TENSORBOARD_CONFIG_FILE_PATH"]).read_text())
    pathlib.Path(told["LocalPath"], "own.txt").write_text(told["LocalPath"])
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.ones_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
    for step in range(3):
        optimizer.zero_grad()
        torch.nn.MSELoss()(model(torch.ones(1, 1)), torch.zeros(1, 1)).backward()
        optimizer.step()
"""


def test_a_jobs_event_files_and_the_scripts_own_arrive(workspace, s3_bucket, image_or_none):
    """A container writes to a folder that it has mounted, and a process to S3."""
    place = workspace / "boards" if image_or_none else s3_bucket
    board = TensorBoardOutputConfig(place)
    estimator = Estimator(image_or_none, entry_point=write_script("train.py", SCRIPT), tensorboard_output_config=board)
    estimator.fit(job_name="job", logs=False)
    assert estimator.latest_job_tensorboard_artifacts_path() == f"{place}/job/tensorboard-output"
    download(f"{place}/job/tensorboard-output", workspace / "read/job")
    train = read_back(workspace / "read")["job"]["TRAIN"]
    assert points(train["MSELoss_output_0"]) == {0: 1, 1: 0.25, 2: 0.0625}
    assert points(train["weights/Linear_weight"])[1]["max"] == 0.5
    assert ((workspace / "read/job/own.txt").read_text() == "/opt/ml/output/tensorboard") == bool(image_or_none)
    assert list((workspace.parent / "tmp").glob("tensortap*")) == []


@pytest.mark.parametrize(
    ("board", "instance_type", "message"),
    [
        ("s3://bucket", "process", "Give a tensortap.sdk.TensorBoardOutputConfig"),
        (TensorBoardOutputConfig("gs://bucket"), "process", "neither a folder nor"),
        (TensorBoardOutputConfig("boards", "inside"), "local", "absolute path"),
    ],
)
def test_a_wrong_config_is_refused_at_once(board, instance_type, message):
    with pytest.raises(ConfigError, match=message):
        Estimator("image", instance_type=instance_type, entry_point="train.py", tensorboard_output_config=board)
