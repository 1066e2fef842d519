import json

import pytest

from smdebug import modes
from tests.pytorch.running import EVERYTHING, HEALTH, SCRIPTS, assert_same_steps, assert_unchanged, assert_values


@pytest.mark.parametrize("case", ["hugging_face", "lightning"])
def test_a_library_loop_is_unchanged_and_captured(fresh, case):
    plain = fresh(SCRIPTS / "libraries.py", case)
    watched = fresh(SCRIPTS / "libraries.py", case, config=EVERYTHING)
    assert_unchanged(watched, plain)
    assert_values(watched.trial, plain.truth())
    assert_same_steps(watched.trial, plain.truth())
    assert (watched.trial.status, watched.trial.gaps, watched.trial.incident()) == ("completed", [], None)


def test_the_distilgpt2_example_is_recorded(fresh):
    run = fresh(SCRIPTS.parents[2] / "examples/distilgpt2/train.py", "--steps=2", "--context=8", config=HEALTH)
    printed, trial = json.loads(run.stdout.splitlines()[-1]), run.trial
    loss = trial.tensor("loss_output_0")
    assert loss.series(mode=modes.TRAIN)[1].tolist() == pytest.approx(printed["losses"], rel=1e-4)
    assert loss.value(0, modes.EVAL) == pytest.approx(printed["held_out"])
    assert len(trial.tensor_names(collection="gradients")) == 76
    assert (run.said, trial.gaps) == ([], [])
