"""Steps that repeat the one before take a short way through the adapter. It must record what the long way does."""

import numpy as np
import pytest

from smdebug import modes
from tests.pytorch.running import HEALTH, SCRIPTS, assert_same_steps, assert_unchanged, assert_values

SCRIPT, ODD = SCRIPTS / "long_runs.py", 77


@pytest.mark.parametrize(
    "case",
    ["no_surprise", "a_second_backward", "evaluation_in_the_middle_of_a_step", "evaluation_that_looks_like_training"],
)
def test_every_step_is_recorded_whatever_interrupts_the_routine(forked, case):
    plain = forked(SCRIPT, case)
    truth = plain.truth()
    watched = forked(SCRIPT, case, config=HEALTH)
    assert_unchanged(watched, plain)
    assert_values(watched.trial, {key: value for key, value in truth.items() if "bias" not in key[0]})
    assert_same_steps(watched.trial, truth)
    config = {
        "HookParameters": {"save_interval": 1, "reductions": "mean"},
        "CollectionConfigurations": [{"CollectionName": name} for name in ("biases", "gradients")],
    }
    trial = forked(SCRIPT, case, config=config).trial
    for name in ("Net_fc2.bias", "gradient/Net_fc2.bias"):
        expected = [value.max() for (key, _, _), value in truth.items() if key == name]
        np.testing.assert_array_equal(trial.tensor(name).series("max", modes.TRAIN)[1], expected)


@pytest.mark.parametrize(
    ("case", "stage"),
    [
        ("nan_in_forward", "forward"),
        ("nan_in_backward", "backward"),
        ("nan_in_a_parameter_that_had_no_gradient", "loss"),
        ("nan_in_the_update", "update"),
    ],
)
def test_the_first_nan_is_caught_in_a_routine(forked, case, stage):
    incident = forked(SCRIPT, case, config=HEALTH).trial.incident()
    assert (incident.step, incident.stage, incident.exact) == (ODD, stage, True)
    assert (incident.args()[0].shape, incident.labels()["target"].shape) == ((2, 6), (2,))


def test_most_steps_of_a_plain_loop_are_routine(forked):
    script = """
        import long_runs
        from tensortap.injector.torch.training import Training
        followed, follow = [], Training.before_update
        Training.before_update = lambda self, *details: followed.append(self.rounds) or follow(self, *details)
        long_runs.no_surprise(Truth())
        print(len(followed))
    """
    assert 3 < int(forked.source(script, config={"HookParameters": {"save_interval": 1000}}).stdout) < 55
