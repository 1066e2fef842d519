"""The scripts print Dynamo's counters, so equal output means no added graph, graph break or recompile."""

import numpy as np
import pytest

from smdebug import modes
from tests.pytorch.running import SCRIPTS, assert_same_steps, assert_statistics, assert_unchanged, assert_values

SCRIPT = SCRIPTS / "compiled.py"
#: Weights and gradients in full at each step, and activations on and off as the automatic schedule has it.
CONFIG = {
    "HookParameters": {"health_record": True, "save_interval": 1},
    "CollectionConfigurations": [{"CollectionName": name} for name in ("weights", "biases", "gradients", "outputs")],
}


@pytest.mark.parametrize(
    ("case", "absent"),
    [
        ("whole_model", ["Activations inside Net"]),
        ("in_place_with_a_graph_break", ["Activations inside Net"]),
        ("optimizer", []),
        ("bound_optimizer_step", []),
        ("optimizer_traced_whole", []),
        ("whole_step", ["Activations", "Collection outputs"]),
    ],
)
def test_compiled_training_is_unchanged_and_captured(forked, fresh, case, absent):
    plain, watched = forked(SCRIPT, case), fresh(SCRIPT, case, config=CONFIG)
    assert_unchanged(watched, plain)
    assert_values(watched.trial, plain.truth())
    assert_same_steps(watched.trial, plain.truth())
    assert [gap.what for gap in watched.trial.gaps] == absent


@pytest.mark.parametrize("case", ["whole_model", "in_place_with_a_graph_break"])
def test_a_replay_gives_the_activations_and_changes_nothing(forked, case):
    layers = {"CollectionName": "layers", "CollectionParameters": {"save_interval": 8}}
    config = {
        "HookParameters": {"health_record": True, "replay_activations": True},
        "CollectionConfigurations": [layers],
    }
    plain, watched = forked(SCRIPT, case), forked(SCRIPT, case, config=config)
    trial, truth = watched.trial, plain.truth()
    assert_unchanged(watched, plain)
    assert_statistics(trial, {key: value for key, value in truth.items() if key[0] != "Net_output_0"})
    assert (trial.tensor("fc1_output_0").info.replayed, trial.tensor("Net_output_0").info.replayed) == (True, False)
    assert trial.gaps == []
    for step in (0, 16):
        x = trial.tensor("Net_input_0").value(step, modes.TRAIN)
        expected = x @ truth["Net_fc1.weight", "TRAIN", step].T + truth["Net_fc1.bias", "TRAIN", step]
        np.testing.assert_allclose(trial.tensor("fc1_output_0").value(step, modes.TRAIN), expected, atol=1e-5)
