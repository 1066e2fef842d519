"""JAX, against what NumPy worked out. TENSORTAP_TEST_JAX names another environment to try."""

import os

import numpy as np
import pytest

from smdebug import modes
from tensortap.trials import diagnose
from tests.frameworks.conftest import shared  # noqa: F401
from tests.frameworks.running import SCRIPTS, Suite

WITH_VALUES = (
    *("with_optax", "by_hand", "jitted_apart", "eager", "in_halves", "linen", "with_nnx", "sharded", "with_dropout"),
    *("calling_back", "health", "health_apart", "on_a_device", "in_a_scan", "halves_in_a_scan", "in_pmap"),
    *("evaluated_with_gradients", "in_place", "on_explicit_axes", "with_no_tracing"),
)
NOT_RECORDED = {"scan_with_no_losses": "does not return the loss of each", "ahead_of_time": "ahead of time"}
NANS = {"nan_in_batch": "input", "nan_in_forward": "forward", "nan_in_backward": "backward", "nan_in_update": "update"}
OTHERS = "two_models", "sweep", "large", "recompiled", "with_errors", "nan_in_a_scan"
# A trial with no step is written only when the process ends, so `ahead_of_time` comes last.
JAX = Suite(
    "jax-steps",
    os.environ.get("TENSORTAP_TEST_JAX", "jax"),
    "jax_steps.py",
    (*WITH_VALUES, *NANS, *OTHERS, *NOT_RECORDED),
)
GAPS = {
    "in_halves": ["The sum of accumulated gradients"],
    "halves_in_a_scan": ["The sum of accumulated gradients"],
    "calling_back": ["Gradients"],
    "in_pmap": ["Gradients"],
    "in_a_scan": ["Tensors of the steps inside jax.lax.scan"],
}


@pytest.fixture
def case(shared):  # noqa: F811
    return lambda name: JAX.case(shared, name)


@pytest.mark.parametrize("name", WITH_VALUES)
def test_training_is_unchanged_and_the_trial_holds_its_values(case, name):
    case(name).assert_unchanged()
    case(name).assert_values()
    assert case(name).gaps == ["Activations", *GAPS.get(name, [])]


@pytest.mark.parametrize("name", ["health", "health_apart", "on_a_device"])
def test_the_update_is_the_learning_rate_times_the_gradient(case, name):
    with np.load(case(name).folder / f"{name}.npz") as expected:
        gradients = [expected[f"TRAIN {step} gradient/two.kernel"] for step in range(3)]
    steps, sizes = case(name).trial.tensor("two.kernel").series("update_rms", modes.TRAIN)
    assert steps[:3].tolist() == [0, 1, 2]
    np.testing.assert_allclose(sizes[:3], [0.1 * np.sqrt(np.mean(one**2)) for one in gradients], 1e-4)


def test_an_update_inside_a_scan_is_that_of_one_step(case):
    with np.load(case("in_a_scan").folder / "in_a_scan.npz") as expected:
        gradients = [expected[f"TRAIN {step} gradient/two.kernel"] for step in (0, 2)]
    steps, sizes = case("in_a_scan").trial.tensor("two.kernel").series("update_rms", modes.TRAIN)
    assert steps.tolist() == [0, 2]
    np.testing.assert_allclose(sizes, [0.1 * np.sqrt(np.mean(one**2)) for one in gradients], 1e-4)


def test_the_rate_of_an_update_in_another_call_is_that_of_its_step(case):
    steps, rates = case("jitted_apart").trial.tensor("scalar/learning_rate").series(mode=modes.TRAIN)
    assert (steps.tolist(), rates.tolist()) == ([0, 1, 2], [0.1] * 3)


@pytest.mark.parametrize(("name", "words"), NOT_RECORDED.items())
def test_the_trial_says_why_a_step_is_not_recorded(case, name, words):
    assert case(name).output("watched.out") == case(name).output("plain.out")
    trial = case(name).trial
    assert not trial.tensor_names()
    assert words in next(gap.reason for gap in trial.gaps if gap.what == "Nothing captured")


@pytest.mark.parametrize(("name", "stage"), NANS.items())
def test_the_first_nan_has_its_step_and_stage(case, name, stage):
    case(name).assert_unchanged()
    incident = case(name).trial.incident()
    assert (incident.step, incident.stage, incident.exact) == (5, stage, True)
    assert incident.missing.keys() == {"rng"}


@pytest.mark.parametrize(("name", "comment"), [("nan_in_forward", "makes -inf"), ("nan_in_backward", "has no slope")])
def test_the_verdict_names_the_line_that_made_the_nan(case, name, comment):
    lines = (SCRIPTS / "jax_steps.py").read_text().splitlines()
    number = next(number for number, line in enumerate(lines, 1) if line.endswith(comment))
    finding = diagnose(case(name).trial).findings[0]
    assert (finding.rule, finding.where) == ("non_finite", f"jax_steps.py:{number}")


def test_a_nan_inside_a_scan_has_its_own_step(case):
    case("nan_in_a_scan").assert_unchanged()
    incident = case("nan_in_a_scan").trial.incident()
    assert (incident.step, incident.stage) == (5, "input")
    assert "jax.lax.scan" in incident.missing["weights"]


def test_a_large_donated_model_has_the_step_of_its_nan_but_not_the_place(case):
    case("large").assert_unchanged()
    trial = case("large").trial
    incident = trial.incident()
    assert (incident.step, incident.exact) == (21, False)
    assert "donated" in incident.missing["weights"]
    assert trial.tensor("loss_output_0").steps(modes.TRAIN) == list(range(24))


def test_models_that_take_turns_share_their_steps(case):
    case("two_models").assert_unchanged()
    trial = case("two_models").trial
    assert trial.step_count(modes.TRAIN) == 4
    first, second = (trial.tensor(name).value(0, modes.TRAIN) for name in ("one.kernel", "model2.one.kernel"))
    np.testing.assert_array_equal(2 * first, second)
    assert trial.tensor("loss2_output_0").steps(modes.TRAIN) == [0, 1, 2, 3]
    gradients = [trial.tensor(name).value(0, modes.TRAIN) for name in trial.tensor_names(collection="gradients")]
    norm = np.sqrt(sum(np.sum(gradient**2) for gradient in gradients))
    assert trial.tensor("scalar/gradient_norm").value(0, modes.TRAIN) == pytest.approx(norm, 1e-5)


def test_a_fresh_model_begins_an_attempt(case):
    case("sweep").assert_unchanged()
    assert case("sweep").trial.step_count(modes.TRAIN) == 3


def test_recompilations_are_reported_with_their_reason(case):
    case("recompiled").assert_unchanged()
    (finding,) = (one for one in diagnose(case("recompiled").trial).findings if one.rule == "recompilation")
    assert "jax.jit has compiled step at jax_steps.py" in finding.message
    assert "x was float32[7,6] and is float32[8,6]" in finding.message


def test_the_scripts_errors_stay_its_own(case):
    case("with_errors").assert_unchanged()
    assert "deleted" in case("with_errors").output("watched.out")
