"""Event files from a training process, read back by TensorBoard."""

import json
import os
import sys

import numpy as np
import pytest

from smdebug import modes
from tensortap.core.eventfiles import framing
from tensortap.core.stores import open_store
from tensortap.injector.recording import writer
from tensortap.trials import create_trial
from tensortap.trials.export.tensorboard import export_tensorboard
from tests.support import wait_for
from tests.support.cli import tensortap, write_script
from tests.support.recording import Recording, record_sample, weight
from tests.tensorboard_files.reading import assert_histogram, download, points, read_back

SCRIPT = """
    import os, sys
    sys.modules.update(dict.fromkeys(["google.protobuf", "tensorboard"]))
    os.chdir("/")
    import torch
    torch.manual_seed(0)
    model, x = torch.nn.Linear(8, 8), torch.randn(4, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    seen = {"first": model.weight.tolist(), "losses": []}
    for step in range(40):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(x), x)
        loss.backward()
        optimizer.step()
        seen["losses"].append(loss.item())
    print(__import__("json").dumps(seen))
"""


def test_the_checksum_is_the_formats():
    crc = 0xE3069283  # CRC-32C's check value
    assert int.from_bytes(framing.checksum(b"123456789"), "little") == ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32


def test_a_run_shows_what_an_export_does(tmp_path, s3_bucket, monkeypatch):
    monkeypatch.setattr(writer, "FLUSH_SECONDS", 0)
    boards = tmp_path / "boards"
    record_sample(boards / "inside", export_tensorboard=True, reductions="l2")
    record_sample(tmp_path / "remote", tensorboard_dir=f"{s3_bucket}/board", reductions="l2")
    record_sample(tmp_path / "plain", tensorboard_dir=str(boards / "plain"), save_histogram=False)
    download(f"{s3_bucket}/board", boards / "remote")
    export_tensorboard(create_trial(boards / "inside"), open_store(boards / "exported"))
    shown = read_back(boards)
    assert {f"tensorboard/{run}": tags for run, tags in shown["exported"].items()} == shown["inside"]
    assert {tag: points(rows) for tag, rows in shown["remote"]["TRAIN"].items()} == {
        tag: points(rows) for tag, rows in shown["exported"]["TRAIN"].items()
    }
    assert_histogram(points(shown["remote"]["TRAIN"]["all/Net_fc.weight"])[7], weight(5))
    assert (set(shown["plain"]["TRAIN"]), create_trial(boards / "inside").gaps) == ({"loss"}, [])


def test_files_grow_while_the_job_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "FLUSH_SECONDS", 0)
    recording, size = Recording(tmp_path, export_tensorboard=True), 0
    for step in range(2):
        recording.step({"loss": float(step)})
        wait_for(lambda: sum(file.stat().st_size for file in tmp_path.glob("tensorboard/TRAIN/*")) > size, "an event")  # noqa: B023
        (size,) = [file.stat().st_size for file in tmp_path.glob("tensorboard/TRAIN/*")]
    recording.close()


@pytest.mark.parametrize("place", ["a file/board", "ftp://board"])
def test_a_place_that_cannot_be_written_costs_one_warning(workspace, capfd, place):
    (workspace / "a file").touch()
    record_sample("trial", tensorboard_dir=place)
    trial = create_trial("trial")
    assert (len(trial.steps()), [gap.what for gap in trial.gaps]) == (8, ["TensorBoard's files, from here on"])
    (warning,) = capfd.readouterr().err.splitlines()
    assert place in warning


def test_a_hook_of_the_scripts_own(workspace):
    script = """
        import torch, smdebug.pytorch as smd
        hook = smd.Hook("trial", export_tensorboard=True, include_collections=["weights", "biases"])
        hook.get_collection("biases").save_histogram = False
        model, loss = torch.nn.Linear(1, 2), torch.nn.L1Loss()
        model.load_state_dict({"weight": torch.tensor([[1.0], [3.0]]), "bias": torch.zeros(2)})
        hook.register_module(model)
        hook.register_loss(loss)
        loss(model(torch.ones(1)), torch.zeros(2))
        hook.save_scalar("accuracy", 0.5)
        print(hook.tensorboard_dir)
    """
    assert (
        tensortap(write_script("train.py", script), program=sys.executable).stdout == f"{workspace}/trial/tensorboard\n"
    )
    shown = {tag: rows[0][1] for tag, rows in read_back(workspace / "trial")["tensorboard"]["GLOBAL"].items()}
    assert_histogram(shown.pop("weights/Linear_weight"), [1, 3])
    assert shown == {"L1Loss_output_0": 2, "scalar/accuracy": 0.5}


def test_an_unedited_script_with_neither_protobuf_nor_tensorboard(workspace, s3_bucket):
    script = write_script("train.py", SCRIPT)
    write_script("near.json", json.dumps({"LocalPath": "trial", "HookParameters": {"tensorboard_dir": "boards/near"}}))
    write_script("far.json", json.dumps({"HookParameters": {"export_tensorboard": "true"}}))
    seen = json.loads(
        tensortap(script, program=sys.executable, env={**os.environ, "TENSORTAP_CONFIG": "near.json"}).stdout
    )
    assert json.loads(tensortap("run", "--config", "far.json", "--out", f"{s3_bucket}/run", script).stdout) == seen
    download(f"{s3_bucket}/run/tensorboard", workspace / "boards/far")
    shown, trial = read_back(workspace / "boards"), create_trial("trial")
    (loss,) = trial.tensor_names(collection="losses")
    for train in (shown["near"]["TRAIN"], shown["far"]["TRAIN"]):
        assert [row[:2] for row in train[loss]] == [list(pair) for pair in enumerate(seen["losses"])]
        assert_histogram(points(train["weights/Linear_weight"])[0], seen["first"])
    steps, norms = trial.tensor("gradient/Linear_weight").series("l2", modes.TRAIN)
    np.testing.assert_allclose(
        [row[:2] for row in shown["near"]["TRAIN"]["l2/gradient/Linear_weight"]], np.c_[steps, norms], 1e-6
    )
    assert list((workspace.parent / "tmp").glob("tensortap*")) == []
