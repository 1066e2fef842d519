"""Keras's logs, and `record()` around a model that Keras has traced already."""

from pathlib import Path

import numpy as np
import pytest

from smdebug import modes
from tensortap.trials.logged import logged_metrics
from tests.frameworks.running import run
from tests.support.once import once

SCRIPT = Path(__file__).with_name("scripts") / "with_keras.py"


def on(backend, factory):
    return once(factory, f"keras-{backend}", lambda at: run("tensorflow", SCRIPT, cwd=at, KERAS_BACKEND=backend))


@pytest.mark.parametrize("backend", ["tensorflow", "torch"])
def test_fit(backend, tmp_path_factory):
    found = on(backend, tmp_path_factory)
    assert found["watched"] == found["plain"]
    assert found["leftovers"] == []
    assert found.trial("fit").attempts == 2
    for attempt, epochs in enumerate((3, 2)):
        trial = found.trial("fit", attempt)
        metrics = logged_metrics(trial)
        assert {name: one.values.tolist() for name, one in metrics.items()} == found["watched"][attempt]
        steps = trial.tensor("loss_output_0").steps(modes.TRAIN)
        assert len(steps) == 4 * epochs
        assert metrics["val_accuracy"].steps.tolist() == steps[3::4]
        assert trial.metadata["parameters"] == {"trainable": 16 * 4 + 4, "frozen": 8 * 16 + 16}
        assert trial.metadata["trainer"].items() >= {"batch_size": 16, "epochs": epochs}.items()
        assert trial.metadata["seeds"][backend] == 4
        assert trial.gaps == []


def test_a_function_that_an_earlier_block_traced(tmp_path_factory):
    found = on("tensorflow", tmp_path_factory)
    assert found.trial("function").attempts == 3
    for attempt, losses in enumerate(found["losses"]):
        trial = found.trial("function", attempt)
        (name,) = [name for name in trial.tensor_names() if trial.tensor(name).info.objective]
        np.testing.assert_allclose(trial.tensor(name).series(mode=modes.TRAIN)[1], losses, rtol=1e-6)
