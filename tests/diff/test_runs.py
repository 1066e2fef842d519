"""Real PyTorch runs, recorded by `tensortap run` and compared by `tensortap diff`."""

import json
from pathlib import Path

import numpy as np
import pytest

from tensortap.core.secrets import digest
from tensortap.trials import create_trial, diff
from tensortap.trials.diff import Change
from tests.support.cli import tensortap, tensortap_json
from tests.support.once import once
from tests.support.s3 import free_ports

SCRIPT = Path(__file__).with_name("train.py")
SECRET = "correct-horse-battery"
STATISTICS = {"HookParameters": {"save_interval": 1, "health_record": True}}
VALUES = {"HookParameters": {"save_all": True, "save_interval": 19, "save_steps": [1, 2, 56]}}
RUNS = {
    "base": (None, ["--seed", "0"]),
    "again": (None, ["--seed=0", "--hf-token", SECRET]),
    "seed": (None, ["--seed", "1"]),
    "layer": (None, ["--seed", "0", "--activation", "Tanh"]),
    "batch": (None, ["--seed", "0", "--odd-batch", "57"]),
    "dense": (STATISTICS, []),
    "values": (VALUES, ["--odd-batch", "57"]),
    "workers": (STATISTICS, ["--unsynced-from", "30"]),
}


@pytest.fixture
def run(tmp_path_factory):
    def record(name, folder):
        (config, arguments), launcher = RUNS[name], []
        (folder / "config.json").write_text(json.dumps(config or {}))
        if name == "workers":
            launcher = ["--", "torchrun", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"]
            launcher += ["--master-port", free_ports(1)[0]]
        options = ["--config", folder / "config.json"] if config else []
        return tensortap("run", "--out", folder / "trial", *options, *launcher, SCRIPT, *arguments, code=None)

    return lambda name: once(tmp_path_factory, f"diff-{name}", lambda folder: record(name, folder)).folder / "trial"


def where(result):
    return result.first_difference and (result.first_difference.step, result.first_difference.tensor)


def test_identical_runs_do_not_differ_and_a_secret_argument_is_not_recorded(run):
    found = tensortap_json("diff", run("base"), run("again"), code=0)
    assert (found["first_difference"], found["verdict"], found["compared_steps"]) == (None, "same", 102)
    assert found["settings"] == [
        {"section": "argument", "name": "--hf-token", "a": None, "b": digest("hf-token", SECRET)}
    ]
    assert not any(SECRET.encode() in path.read_bytes() for path in run("again").rglob("*") if path.is_file())


def test_another_seed_shows_in_the_first_weight_that_is_used(run):
    found = tensortap_json("diff", run("base"), run("seed"), code=1)
    assert {"step": 0, "tensor": "Net_stem.weight"}.items() <= found["first_difference"].items()
    assert found["settings"] == [
        {"section": "argument", "name": "--seed", "a": "0", "b": "1"},
        {"section": "seed", "name": "torch", "a": 0, "b": 1},
    ]


def test_a_changed_layer_shows_in_its_output(run):
    result = diff(run("base"), run("layer"))
    assert where(result) == (0, "second_output_0")
    assert result.model == (Change("layer", "second", "ReLU", "Tanh"),)
    text = tensortap("diff", run("base"), run("layer"), code=1).stdout
    assert "They part at step 0, first in second_output_0." in text
    assert ["layer", "second", "ReLU", "Tanh"] in [line.split() for line in text.splitlines()]


def test_another_batch_shows_at_its_step_in_the_health_record(run):
    result = diff(run("base"), run("batch"))
    both = all(57 in create_trial(run(name)).tensor("Net_input_0").steps("TRAIN") for name in ("base", "batch"))
    assert where(result) == (57, "Net_input_0" if both else "CrossEntropyLoss_output_0")
    assert both or "the batch of step 57" in result.notes[0]


def test_another_batch_shows_in_the_input_with_statistics_against_values(run):
    result = diff(run("dense"), run("values"))
    assert where(result) == (57, "Net_input_0")
    assert result.first_difference.when == "at step 57"
    assert {series.name for series in result.growth} == {"loss", "weights", "gradients", "activations"}


def test_the_gap_of_the_loss_is_that_of_the_two_series(run):
    a, b = (create_trial(run(n)).tensor("CrossEntropyLoss_output_0").series(mode="TRAIN")[1] for n in ("base", "batch"))
    loss = next(series for series in diff(run("base"), run("batch")).growth if series.name == "loss")
    assert (loss.steps[0], loss.steps[-1]) == (57, 99)
    np.testing.assert_allclose(loss.gaps, (abs(a - b) / np.maximum(a, b))[list(loss.steps)])


@pytest.mark.parametrize(("a", "b"), [("base", "dense"), ("batch", "values")])
def test_one_training_under_two_configs_does_not_differ(run, a, b):
    result = diff(run(a), run(b))
    assert (result.verdict, result.compared_tensors > 20) == ("same", True)


def test_workers_are_alike_until_their_gradients_are_not_averaged(run):
    assert diff(create_trial(run("workers"), range_steps=(0, 30))).verdict == "same"
    found = tensortap_json("diff", run("workers"), code=1)["first_difference"]
    assert (found["step"], found["tensor"], found["workers"]) == (
        30,
        "gradient/Net_head.weight",
        ["worker_0", "worker_1"],
    )
    assert where(diff(run("workers"), run("workers"), worker_a=1, worker_b="worker_0")) == (30, found["tensor"])
    assert diff(run("workers"), run("workers")).verdict == "same"
