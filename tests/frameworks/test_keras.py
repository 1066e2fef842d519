"""`fit`, `evaluate` and `predict`, against a network trained in NumPy or the weights' own changes."""

import numpy as np
import pytest

from smdebug import modes
from tensortap.core.kinds import Kind
from tests.frameworks.running import Suite

ON_TENSORFLOW = (
    *("sequential", "functional", "subclassed", "own_step", "eager", "steps_per_execution", "xla"),
    *("xla_steps_per_execution", "float16", "bfloat16", "overflowing", "mirrored", "hard", "hard_xla", "dropout"),
    *("sparse", "saved", "device", "attention_xla", "overflowing_xla"),
)
ON_OTHERS = ("sequential", "subclassed", "steps_per_execution", "float16", "hard", "dropout", "device")
ON_JAX = (*ON_OTHERS, "attention_xla", "overflowing_xla", "eager")
NOT_ON_KERAS_2 = ("eager", "bfloat16", "hard_xla", "device", "attention_xla")
ON_KERAS_2 = (*(name for name in ON_TENSORFLOW if name not in NOT_ON_KERAS_2), "dropout_xla")
ON_OLDEST = ("sequential", "subclassed", "own_step", "xla", "float16", "dropout", "hard")
KERAS_3 = Suite("keras3", "tensorflow", "fit.py", ON_TENSORFLOW)
SUITES = [
    KERAS_3,
    Suite("tf_keras", "tensorflow", "fit.py", ON_KERAS_2, ("KERAS_PACKAGE=tf_keras",)),
    Suite("keras2", "tensorflow-estimator", "fit.py", ON_OLDEST),
    Suite("jax", "tensorflow", "fit.py", ON_JAX, ("KERAS_BACKEND=jax",)),
    Suite("torch", "tensorflow", "fit.py", ON_OTHERS, ("KERAS_BACKEND=torch",)),
]
TOLERANCES = {"float16": 0.01, "bfloat16": 0.06}
WITHOUT_REFERENCE = ("overflowing", "hard", "hard_xla", "saved", "attention_xla", "overflowing_xla")


def cases(*names):
    found = [(suite, name) for suite in SUITES for name in suite.cases if not names or name in names]
    return pytest.mark.parametrize(("suite", "name"), found, ids=[f"{suite.name}-{name}" for suite, name in found])


@cases()
def test_training_is_unchanged_and_the_trial_holds_its_values(shared, suite, name):
    case = suite.case(shared, name)
    case.assert_unchanged()
    assert case.trial.step_count(modes.TRAIN) == 6
    assert case.trial.incident() is None
    assert len(case.trial.events("model")) == 1
    if name not in ("mirrored", "sparse"):
        has_a_penalty = name in ("hard_xla", "attention_xla") or (suite.name, name) == ("jax", "hard")
        assert case.gaps == ["The terms of the loss, under XLA"] * has_a_penalty
    if name not in WITHOUT_REFERENCE:
        case.assert_values(TOLERANCES.get(name, 1e-5))


@cases("subclassed")
def test_tensors_have_their_kinds_in_execution_order(shared, suite, name):
    trial = suite.case(shared, name).trial
    infos = sorted((trial.tensor(name).info for name in trial.tensor_names()), key=lambda info: info.order)
    outputs = [(info.name, info.layer_type) for info in infos if info.kind in (Kind.LAYER_OUTPUT, Kind.MODEL_OUTPUT)]
    assert outputs == [("fc1_output_0", "ReLU"), ("fc2_output_0", "Dense"), ("Net_output_0", "Net")]
    assert trial.tensor_names(collection="biases") == ["Net_fc1.bias", "Net_fc2.bias"]
    assert trial.tensor_names(collection="weights") == ["Net_fc1.kernel", "Net_fc2.kernel"]
    assert trial.tensor_names(collection="metrics") == ["accuracy", "loss", "scalar/accuracy", "scalar/loss"]
    assert trial.tensor("loss_output_0").info.objective
    assert trial.labels(0, modes.TRAIN)[0].size == 16


@cases("hard")
def test_a_schedule_is_kept_for_fused_activations_and_optimizer_state(shared, suite, name):
    trial = suite.case(shared, name).trial
    assert trial.tensor("Functional_conv2d.kernel").steps(modes.TRAIN) == [0, 2, 4]
    inner, activated = (trial.tensor(name).value(2, modes.TRAIN) for name in ("dense_output_0", "activation_output_0"))
    np.testing.assert_allclose(np.tanh(inner), activated, atol=1e-6)
    assert trial.tensor("optimizer/Functional_conv2d.kernel/momentums").value(2, modes.TRAIN).std() > 0


@cases("overflowing", "overflowing_xla")
def test_updates_that_the_loss_scale_skips_are_marked(shared, suite, name):
    case = suite.case(shared, name)
    halved = int(case.output("plain.out").split("halved ")[1].split()[0])
    assert 0 < halved < 6
    assert len(case.trial.skipped_steps()) == halved


@cases("saved")
def test_the_health_record_measures_updates_and_an_export_holds_no_callback(shared, suite, name):
    case, reference = suite.case(shared, name), suite.case(shared, "sequential").trial.tensor("Sequential_fc1.kernel")
    assert "callbacks 0\n" in case.output("watched.out")
    before, after = (reference.value(step, modes.TRAIN) for step in (1, 2))
    kernel = case.trial.tensor("Sequential_fc1.kernel")
    assert kernel.reduction_value(1, "std", modes.TRAIN) == pytest.approx(before.std(), 1e-5)
    ratio = np.linalg.norm(after - before) / np.linalg.norm(before)
    assert kernel.reduction_value(1, "update_ratio", modes.TRAIN) == pytest.approx(ratio, 1e-4)


def test_the_trial_says_what_it_left_out(shared):
    assert KERAS_3.case(shared, "mirrored").gaps == ["Other replicas' activations, and the terms of the loss"]
