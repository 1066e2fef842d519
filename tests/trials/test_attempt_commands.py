"""A launch that trains fresh models in turn has a verdict for each, and users' text in it stays text."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

from tensortap.core.config import parse_config
from tensortap.core.format.keys import new_token
from tensortap.core.kinds import Kind, TensorInfo
from tensortap.core.modes import ModeKeys
from tensortap.injector.recording.output import Destination
from tensortap.injector.recording.recorder import Recorder
from tensortap.sdk.cli import _app
from tensortap.sdk.verdict import say_verdict
from tests.support.recording import NumpyOps

LOSS = "loss\x1b[2J\nforged\u202e"
FALLING = 2 * np.exp(-np.arange(200) / 40)
DIVERGING = 2 * np.exp(np.arange(100) / 5)


def launch(folder, *models):
    token = new_token()
    for turn, losses in enumerate(models):
        recorder = Recorder(parse_config({}), Destination(str(folder), token, turn=turn), {})
        for loss in losses:
            step = recorder.begin(ModeKeys.TRAIN, NumpyOps())
            step.readings.add_scalar(recorder.selection.slot(TensorInfo(LOSS, Kind.LOSS, objective=True)), (loss,))
            recorder.commit(step, NumpyOps())
        recorder.gap(LOSS, f"No {LOSS}.")
        recorder.close("completed")
    return str(folder)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return launch(tmp_path_factory.mktemp("sweep") / "trial", DIVERGING, FALLING)


def tensortap(*arguments, code=0):
    result = CliRunner().invoke(_app, list(arguments), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.stdout


@pytest.mark.parametrize("command", ["diagnose", "watch"])
def test_an_earlier_model_that_went_badly_is_no_clean_exit(path, command):
    first, second = tensortap(command, path, code=1).split("Attempt 1 (model 2 of 2):")
    assert "Attempt 0 (model 1 of 2):" in first
    assert "loss_diverges" in first
    assert "No problem found" in second
    assert second.endswith("1 of 2 models went badly: attempt 0.\n")
    assert "Attempt" not in tensortap(command, path, "--attempt", "1")
    tensortap(command, path, "--attempt", "0", code=1)


def test_json_keeps_its_form_and_names_the_attempt(path):
    found = json.loads(tensortap("diagnose", path, "--json", code=1))
    assert list(found) == ["findings", "skipped"]
    assert found["findings"][0]["rule"] == "loss_diverges"
    assert found["findings"][0]["message"].startswith("In attempt 0, an earlier model: ")


def test_an_earlier_launch_does_not_count(tmp_path):
    launch(tmp_path, DIVERGING)
    assert "Attempt" not in tensortap("diagnose", launch(tmp_path, FALLING))


def test_a_run_ends_with_each_models_verdict(path, capsys):
    say_verdict(path)
    lines = capsys.readouterr().err.splitlines()
    assert [line for line in lines if "ttempt" in line] == [
        "tensortap: Attempt 0 (model 1 of 2):",
        "tensortap: Attempt 1 (model 2 of 2):",
        "tensortap: 1 of 2 models went badly: attempt 0.",
    ]


def test_show_and_ls_say_which_attempt_they_read(path):
    assert "This is attempt 1 of 2" in tensortap("show", path)
    assert "This is attempt 0 of 2" in tensortap("ls", path, "--attempt", "0")
    first = json.loads(tensortap("show", path, "--attempt", "0", "--json"))
    assert (first["steps"], first["losses"][0]["last"]) == ({"train": 100}, DIVERGING[-1])
    assert json.loads(tensortap("ls", f"{path}/..", "--json"))["trials"][0]["attempts"] == 2


@pytest.mark.parametrize(
    ("command", "code"), [("show", 0), ("show LOSS", 0), ("ls", 0), ("diagnose", 1), ("watch", 1), ("export OUT", 0)]
)
def test_no_command_obeys_a_names_control_characters(path, tmp_path, command, code):
    name, *rest = command.split()
    further = {"LOSS": [LOSS], "OUT": ["--tensorboard", str(tmp_path)]}[rest[0]] if rest else []
    printed = tensortap(name, path, *further, code=code)
    assert "\\x1b[2J" in printed
    assert not {"\x1b", "\u202e"} & set(printed)
    assert "\nforged" not in printed
