"""What a script logs through the real trainers and trackers, which run with no network."""

import json
from pathlib import Path

import numpy as np
import pytest

from smdebug import modes
from tensortap.trials import diagnose
from tensortap.trials.logged import logged_metrics
from tests.support.offline import program, run_offline
from tests.support.once import once

SCRIPT = Path(__file__).with_name("scripts") / "libraries.py"
OFFLINE = {
    "WANDB_MODE": "offline",
    "WANDB_SILENT": "true",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "HF_HUB_OFFLINE": "1",
}


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    def work(folder):
        (folder / "config.json").write_text(json.dumps({"LocalPath": "injected"}))
        command = "env", "TENSORTAP_CONFIG=config.json", program("trackers"), SCRIPT, "watch"
        return run_offline(*command, cwd=folder, **OFFLINE)

    return once(tmp_path_factory, "libraries-watched", work)


def logged(trial):
    found = logged_metrics(trial)
    assert trial.tensor_names(collection="metrics") == sorted(f"scalar/{name}" for name in found)
    assert trial.gaps == []
    return {name: list(zip(one.steps.tolist(), one.values.tolist(), strict=True)) for name, one in found.items()}


def test_the_libraries_receive_the_same(watched, tmp_path_factory):
    plain = once(
        tmp_path_factory, "libraries-plain", lambda at: run_offline(program("trackers"), SCRIPT, cwd=at, **OFFLINE)
    )
    for case in ("by_hand", "lightning", "hidden_nan", "trainer"):
        assert repr(watched[case]) == repr(plain[case])
    assert "tensortap: stopped" not in watched.log


def test_trackers(watched):
    trial = watched.trial("by_hand")
    losses = list(enumerate(watched["by_hand"]["losses"]))
    assert logged(trial) == {
        "before_update": losses,
        "everywhere": losses,
        "nested.value": [(step, step) for step in range(12)],
        "pair/a": [(3, 3), (7, 7), (11, 11)],
        "pair/b": [(3, -3), (7, -7), (11, -11)],
        "x": [(3, 3), (7, 7), (11, 11)],
        "batch": [(3, 6), (7, 14), (11, 22)],
        "logged/learning_rate": [(3, 7), (7, 7), (11, 7)],
        "afterwards": [(2, 1), (5, 2.5)],
    }
    assert trial.tensor("scalar/learning_rate").series(mode=modes.TRAIN)[1].tolist() == [0.1] * 12
    assert trial.metadata["tracker"].keys() == {"width", "db_password", "depth"}
    assert trial.metadata["seeds"] == {"python": 12, "numpy": 11, "torch": 1}


def test_lightning(watched):
    trial = watched.trial("lightning")
    found, board = logged(trial), watched["lightning"]["board"]
    assert found.keys() == {"train_loss_step", "train_loss_epoch", "seldom", "val_acc"}
    assert found["train_loss_step"] == list(enumerate(watched["lightning"]["losses"]))
    assert found["seldom"] == [(0, 0), (4, 4), (8, 8), (12, 12)]
    for name in ("val_acc", "train_loss_epoch"):
        np.testing.assert_allclose(found[name], board[name])
    assert trial.metadata["parameters"] == {"trainable": 16 * 4 + 4, "frozen": 8 * 16 + 16}
    assert trial.metadata["trainer"].items() >= {"max_epochs": 3, "hparams": {"width": 16}}.items()


def test_the_trainer_with_all_trackers_under_injection(watched):
    trial = watched.trial("injected")
    found, history = logged(trial), watched["trainer"]
    for name in ("loss", "grad_norm", "eval_loss", "eval_accuracy", "train_loss"):
        assert found[name] == [(row["step"] - 1, row[name]) for row in history if name in row], name
    assert len(found["eval_accuracy"]) == 3
    assert found["doubled_loss"] == [(step, 2 * loss) for step, loss in found["loss"]]
    assert [name for name in found if "/" in name] == []
    facts = trial.metadata
    assert facts["trainer"].items() >= {"learning_rate": 0.05, "seed": 9, "lr_scheduler_type": "linear"}.items()
    assert facts["versions"].keys() >= {"tensortap", "torch", "transformers", "accelerate", "wandb", "mlflow"}
    assert trial.attempts == 1


def test_no_trial_has_the_secret(watched):
    files = [file for name in ("injected", "by_hand") for file in (watched.folder / name).rglob("*.*")]
    assert files
    assert not [file for file in files if b"hunter2" in file.read_bytes()]


def test_a_nan_that_the_trainer_hides(watched):
    assert np.isfinite([row["loss"] for row in watched["hidden_nan"] if "loss" in row]).all()
    finding = diagnose(watched.trial("hidden_nan")).findings[0]
    assert finding.step == 5
    assert "logs hide that the loss was NaN" in json.dumps(diagnose(watched.trial("hidden_nan")).to_json())
    rules = [finding.rule for finding in diagnose(watched.trial("hidden_in_evaluation")).findings]
    assert "logs_hide_non_finite_loss" in rules
    assert diagnose(watched.trial("injected")).ok
