"""Writing a rule, and what becomes of one that cannot run."""

import json

import numpy as np
import pytest

from tensortap.core.config import parse_config
from tensortap.core.errors import ConfigError
from tensortap.trials import Finding, ModeKeys, create_trial, diagnose
from tensortap.trials.rules import CannotRun, Rule, evaluate, need, rule
from tensortap.trials.rules.builtin import BUILT_IN_RULES
from tests.support import wait_for
from tests.support.recording import Recording, record_sample


@pytest.fixture
def trial(tmp_path):
    record_sample(tmp_path)
    return create_trial(tmp_path)


@rule(need("losses", save_interval=1))
def small_loss(trial):
    steps, losses = trial.tensor("loss").series("value", ModeKeys.TRAIN)
    for step in steps[losses < 0.3][:1]:
        yield Finding("The loss is below 0.3.", "Stop.", step, "loss")


class WeightsAbove(Rule):
    def __init__(self, limit=10):
        self.limit = limit

    def check(self, trial):
        if (peak := trial.tensor("Net_fc.weight").series("max")[1].max()) > self.limit:
            return Finding(f"A weight is {peak:g}.", severity="note")
        return None


def test_functions_classes_and_instances_are_rules(trial):
    diagnosis = diagnose(trial.path, [WeightsAbove, WeightsAbove(1000), small_loss])
    assert [(one.rule, one.step) for one in diagnosis.findings] == [("small_loss", 3), ("weights_above", None)]
    assert not diagnosis.ok
    assert diagnose(trial, [WeightsAbove]).ok
    assert json.loads(json.dumps(diagnosis.to_json()))["findings"][0] == {
        "rule": "small_loss",
        "severity": "warning",
        "step": 3,
        "where": "loss",
        "message": "The loss is below 0.3.",
        "fix": "Stop.",
    }


def lacks_data(trial):
    raise CannotRun("There are no labels.")


@pytest.mark.parametrize(
    ("check", "reason", "crashed"),
    [
        (lacks_data, "There are no labels.", False),
        (lambda trial: trial.tensor("los"), "Did you mean 'loss'?", False),
        (lambda trial: 1 / 0, "ZeroDivisionError", True),
        (lambda trial: ["too high"], "where a Finding belongs", True),
        (lambda trial: Finding("x", severity="fatal"), "Use one of error, warning, note", True),
    ],
)
def test_a_rule_that_raises_is_skipped_and_the_others_run(trial, check, reason, crashed):
    assert evaluate(check, trial).crashed == crashed
    diagnosis = diagnose(trial, [check, small_loss])
    assert reason in diagnosis.skipped[-1].reason
    assert diagnosis.skipped[-1].rule == check.__name__
    assert [finding.rule for finding in diagnosis.findings] == ["small_loss"]


def test_what_is_no_rule_is_refused(trial):
    with pytest.raises(ConfigError, match="'dead_relu' is not a rule"):
        diagnose(trial, ["dead_relu"])
    with pytest.raises(ConfigError, match="with brackets"):
        rule(lacks_data)


def test_needs_are_entries_of_a_config():
    needs = [entry for one in (*BUILT_IN_RULES, small_loss) for entry in one.needs]
    config = parse_config({"CollectionConfigurations": needs})
    assert set(config.requested) == {"losses", "scalars", "weights", "gradients", "layers", "metrics"}


def test_a_live_trial_is_diagnosed_again_as_steps_arrive(tmp_path):
    recording = Recording(tmp_path)
    for step in range(60):
        recording.step({"loss": 2 * 0.97**step})
    wait_for(lambda: any(tmp_path.glob("index/*")), "the first flush")
    trial = create_trial(tmp_path)
    wait_for(lambda: trial.step_count() == 60, "the first steps")
    assert trial.status == "running"
    assert diagnose(trial).findings == ()
    for loss in (50.0, 0.3, 0.3, 0.3, np.nan):
        recording.step({"loss": loss})
    recording.close()
    wait_for(lambda: trial.status == "completed", "the end")
    assert [(one.rule, one.step) for one in diagnose(trial).findings] == [("non_finite", 64), ("loss_spike", 60)]
