"""Which step a logged value goes to, through a real session and recorder."""

import pytest

from smdebug import modes
from tensortap.core.config import parse_config
from tensortap.core.format.keys import new_token
from tensortap.core.kinds import Kind, TensorInfo
from tensortap.injector.origin import Origin
from tensortap.injector.recording.output import Destination
from tensortap.injector.session import Session, as_running
from tensortap.trials import create_trial, diff
from tensortap.trials.logged import is_bookkeeping, is_higher_better, logged_metrics
from tests.support.recording import NumpyOps

LOSS = TensorInfo("loss", Kind.LOSS, objective=True)


def play(folder, script, config=None):
    """`script` has T and E for steps, and (name, value, source, the script's step) for what is logged."""
    session = Session(parse_config(config or {}), Destination(str(folder), new_token()), Origin.unshared(None))
    with as_running(session):
        recorder = session.recorder()
        for item in script:
            if isinstance(item, str):
                step = recorder.begin(modes.TRAIN if item == "T" else modes.EVAL, NumpyOps())
                if item == "T":
                    step.readings.add_scalar(recorder.selection.slot(LOSS), (1.0,))
                recorder.commit(step, NumpyOps())
            else:
                name, value, source, number = (*item, *("board", None)[len(item) - 2 :])
                session.metrics.add(name, (float(value),), source, number)
        session.finish(False, ("completed", ""))
    return create_trial(folder)


def pairs(trial, name="m"):
    found = logged_metrics(trial)[name]
    return list(zip(found.steps.tolist(), found.values.tolist(), strict=True))


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ([*"TTEE", ("m", 1), *"TTE", ("m", 2)], [(1, 1), (3, 2)]),
        (["E", ("m", 1), "T", ("m", 2)], [(0, 1), (0, 2)]),
        ([*"TE", ("m", 1), "E", ("m", 2), "E", ("m", 3), "T", ("m", 4)], [(0, 1), (0, 2), (0, 3), (1, 4)]),
        ([item for n in range(3) for item in (("m", n + 5, "board", n), "T")], [(0, 5), (1, 6), (2, 7)]),
        (["T", ("m", 1), ("m", 1, "wandb"), *"TT", ("m", 1, "mlflow"), ("m", 2)], [(0, 1), (2, 2)]),
        (["T", ("m", 1), "T", ("m", 1)], [(0, 1), (1, 1)]),
        ([*"TTTTT", *[("m", n + 5, "board", n) for n in (0, 2, 4)]], [(0, 5), (2, 7), (4, 9)]),
    ],
    ids=["epochs", "baseline", "episodes", "top of the loop", "three trackers", "unchanged", "history"],
)
def test_each_value_once_at_its_step(tmp_path, script, expected):
    trial = play(tmp_path, script)
    assert pairs(trial) == expected
    assert trial.gaps == []
    assert trial.step_count() == sum(isinstance(item, str) for item in script)


def test_values_with_no_step_of_their_own_are_a_gap(tmp_path):
    trial = play(tmp_path, ["T", ("m", 1), ("m", 2), "T"])
    assert pairs(trial) == [(0, 2)]
    assert [gap.what for gap in trial.gaps] == ["Some values of m"]


@pytest.mark.parametrize("health_record", [True, False])
def test_with_a_config_of_collections(tmp_path, health_record):
    metrics = {"CollectionName": "metrics", "CollectionParameters": {"save_interval": 2}}
    config = {
        "HookParameters": {} if health_record else {"health_record": False},
        "CollectionConfigurations": [metrics],
    }
    trial = play(tmp_path, [item for n in range(4) for item in ("T", ("m", n))], config)
    assert trial.tensor("scalar/m").steps(modes.TRAIN) == [0, 2]
    assert [step for step, _ in pairs(trial)] == ([0, 1, 2, 3] if health_record else [0, 2])


def test_runs_that_log_other_speeds_are_the_same(tmp_path):
    trials = [play(tmp_path / str(speed), ["T", ("speed", speed), "T"]) for speed in (3, 4)]
    assert diff(*trials).verdict == "same"


def test_what_names_tell():
    assert all(map(is_bookkeeping, ["epoch", "train/global_step", "eval_runtime", "charts/SPS", "lr-Adam"]))
    assert not any(map(is_bookkeeping, ["train_loss_epoch", "val_acc_step", "kl", "eval_f1"]))
    directions = {"val_acc": True, "rollout/ep_rew_mean": True, "eval/perplexity": False, "kl": None}
    assert {name: is_higher_better(name) for name in directions} == directions
