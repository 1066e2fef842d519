"""Each of SageMaker's rules, on a run with its fault and on healthy ones."""

import time

import numpy as np
import pytest

from tensortap.core.config import RuleSpec
from tensortap.core.modes import ModeKeys
from tensortap.trials import create_trial
from tensortap.trials.rules import evaluate
from tensortap.trials.rules.sagemaker import PROFILER_RULES, RULES
from tensortap.trials.rules.specs import built_in_rule
from tests.rules.network import Network
from tests.support.recording import Recording

ALONE = [kind.__name__ for kind in RULES if kind.__name__ != "SimilarAcrossRuns"]
#: tests/profiling and tests/boosting have the healthy runs of these.
NEED_ANOTHER_RUN = [kind.__name__ for kind in PROFILER_RULES] + [
    "CreateXgboostReport",
    "FeatureImportanceOverweight",
    "TreeDepth",
]
MEMORISES = {"samples": 48, "separation": 0.12, "steps": 400, "rate": 0.3}


def rule_of(name, **parameters):
    return built_in_rule(RuleSpec(name, name, parameters))


def outcome_of(folder, name, network, **parameters):
    rule = rule_of(name, **parameters)
    return evaluate(rule, network.record(folder, [rule]))


@pytest.mark.parametrize(
    ("name", "parameters", "fault", "where"),
    [
        ("AllZero", {}, {"input_scale": 0}, "Net_input_0"),
        ("AllZero", {"collection_names": "gradients"}, {"bias": -50}, "gradient/Net_a0.weight"),
        ("AllZero", {"tensor_regex": "b0_output", "threshold": "30"}, {}, "b0_output_0"),
        ("CheckInputImages", {}, {"input_mean": 0.5}, "Net_input_0"),
        ("CheckInputImages", {}, {"input_mean": (1, 0, -1)}, "Net_input_0"),
        ("ClassImbalance", {}, {"shares": (0.92, 0.04, 0.04)}, "loss_input_1"),
        ("ClassImbalance", {}, {"shares": (0.5, 0.1, 0.4), "twins": True}, "class 1"),
        ("Confusion", {}, {"twins": True}, "class"),
        ("Confusion", {}, {"twins": True, "evaluates_every": 0}, "class"),
        ("DeadRelu", {}, {"bias": -5}, "b0"),
        ("DeadRelu", {}, {"bias": -5, "functional": True}, "after a0"),
        ("DeadRelu", {}, {"bias": -50, "functional": True, "steps": 5}, "after a0"),
        ("DeadRelu", {"tensor_regex": "a1_input"}, {"bias": -5}, "a1_input_0"),
        ("DeadRelu", {"threshold_inactivity": "40"}, {"bias": -1.2}, "b0"),
        ("ExplodingTensor", {}, {"nan_at": 77}, "loss_output_0"),
        ("ExplodingTensor", {"collection_names": "weights", "only_nan": "True"}, {"nan_at": 77}, "Net_a0.weight"),
        ("LossNotDecreasing", {}, {"rate": 0}, "loss_output_0"),
        ("LossNotDecreasing", {}, {"separation": 0, "samples": 20000}, "loss_output_0"),
        ("LossNotDecreasing", {}, {"ascends_from": 30}, "loss_output_0"),
        ("LossNotDecreasing", {"mode": "EVAL"}, {"rate": 0}, "loss_output_0"),
        ("NLPSequenceRatio", {}, {"padding": 0.7}, "words_input_0"),
        (
            "NLPSequenceRatio",
            {"token_values": "0,3", "token_thresholds_percent": "50,10"},
            {"padding_token": 3},
            "words_input_0",
        ),
        ("Overfit", {}, MEMORISES, "loss_output_0"),
        ("Overtraining", {}, MEMORISES, "loss_output_0"),
        (
            "Overtraining",
            {},
            {"steps": 1200, "evaluates_every": 0, "input_scale": 0},
            "loss_output_0",
        ),
        ("PoorWeightInitialization", {}, {"scale": 7}, "a0"),
        ("PoorWeightInitialization", {}, {"scale": 0.01}, "a0"),
        ("PoorWeightInitialization", {}, {"scale": 0}, "a0"),
        ("SaturatedActivation", {}, {"scale": 8}, "b1"),
        ("SaturatedActivation", {}, {"functions": ("Sigmoid",), "scale": 50, "functional": True}, "after a0"),
        ("SaturatedActivation", {"threshold_tanh_min": "-0.1", "threshold_tanh_max": "0.1"}, {}, "b1"),
        ("SaturatedActivation", {"tensor_regex": "a1_output"}, {"scale": 8}, "a1"),
        ("TensorVariance", {}, {"rate": 1e4}, "Net_a"),
        ("TensorVariance", {"collection_names": "weights", "max_threshold": "1"}, {"scale": 10}, "Net_a0.weight"),
        ("TensorVariance", {"tensor_regex": "Net_input", "min_threshold": 0.01}, {"input_scale": 0.01}, "Net_input_0"),
        ("UnchangedTensor", {}, {"stuck_layer": 1}, "Net_a1.weight"),
        ("UnchangedTensor", {"collection_names": "weights"}, {"rate": 0}, "Net_a0.weight"),
        ("VanishingGradient", {}, {"functions": ("Sigmoid",) * 12}, "gradient/Net_a0.weight"),
        ("WeightUpdateRatio", {}, {"rate": 1e4}, "Net_a0.weight"),
        ("WeightUpdateRatio", {}, {"rate": 1e-10}, "Net_a0.weight"),
        ("WeightUpdateRatio", {"num_steps": "10"}, {"stuck_layer": 1, "steps": 50, "separation": 0.2}, "Net_a1.weight"),
    ],
)
def test_a_rule_fires_on_its_fault_with_only_what_it_asked_for(tmp_path, name, parameters, fault, where):
    outcome = outcome_of(tmp_path, name, Network(**fault), **parameters)
    assert outcome.skipped is None
    (finding,) = outcome.findings
    assert (finding.rule, finding.is_problem) == (name, True)
    assert finding.where.startswith(where)


@pytest.mark.parametrize(
    "healthy",
    [{}, {"functional": True, "seed": 1}, {"batch": 2, "rate": 0.02, "steps": 400}, {"separation": 3, "rate": 0.3}],
    ids=["layers", "functions", "noisy", "converges at once"],
)
def test_no_rule_fires_on_a_healthy_run_or_on_the_way(tmp_path, healthy):
    rules = [rule_of(name) for name in ALONE if name not in NEED_ANOTHER_RUN]
    trial = Network(**healthy).record(tmp_path, rules)
    outcomes = {rule.name: evaluate(rule, trial) for rule in rules}
    assert {name: outcome for name, outcome in outcomes.items() if outcome.findings or outcome.skipped} == {}

    next(tmp_path.glob("index/*.end.json")).unlink()
    for steps in (1, 3, 10, 30, 130):
        so_far = create_trial(tmp_path, range_steps=(0, steps))
        assert so_far.status == "running"
        outcomes = {rule.name: evaluate(rule, so_far) for rule in rules}
        assert {name: outcome for name, outcome in outcomes.items() if outcome.findings or outcome.crashed} == {}, steps


@pytest.mark.parametrize(("change", "fires"), [({}, False), ({"seed": 1}, False), ({"rate": 0.01}, True)])
def test_similar_across_runs(tmp_path, change, fires):
    rule = rule_of("SimilarAcrossRuns", other_trials=str(tmp_path / "other"))
    Network().record(tmp_path / "other", [rule])
    outcome = evaluate(rule, Network(**change).record(tmp_path / "this", [rule]))
    assert (bool(outcome.findings), outcome.skipped) == (fires, None)


def test_a_pause_between_steps_is_a_stall(tmp_path):
    recording = Recording(tmp_path)
    for step in range(4):
        time.sleep(0.6 * (step == 2))
        recording.step({"loss": 1.0})
    recording.close()
    (finding,) = evaluate(rule_of("StalledTrainingRule", threshold=0.5), create_trial(tmp_path)).findings
    assert finding.step == 2


@pytest.mark.parametrize(
    "name", [name for name in ALONE if name not in ("StalledTrainingRule", "MaxInitializationTime")]
)
def test_a_rule_without_its_data_says_so(tmp_path, name):
    recording = Recording(tmp_path, save_shape=True)
    recording.step({"input": np.zeros(3)}, ModeKeys.EVAL)
    recording.close()
    outcome = evaluate(rule_of(name), create_trial(tmp_path))
    assert (outcome.findings, outcome.crashed) == ((), False)
    assert outcome.skipped.reason.startswith(("The trial has no", "The job used no", "An explicit hook keeps no"))


def test_a_pattern_that_matches_nothing_is_not_a_pass(tmp_path):
    assert "'conv9'" in outcome_of(tmp_path, "DeadRelu", Network(steps=5), tensor_regex="conv9").skipped.reason


def test_sagemakers_default_pattern_selects_by_type(tmp_path):
    assert outcome_of(tmp_path, "DeadRelu", Network(bias=-5), tensor_regex=".*relu_output").findings


def test_needs_leave_the_users_collections_as_they_were(tmp_path):
    mine = {"CollectionName": "mine", "CollectionParameters": {"include_regex": "^Net_a0"}}
    layers = {"CollectionName": "layers", "CollectionParameters": {"layer_types": "ReLU"}}
    rules = [rule_of("UnchangedTensor", collection_names="mine"), rule_of("AllZero", collection_names="layers")]
    document = {"HookParameters": {"save_interval": 50}, "CollectionConfigurations": [mine, layers]}
    trial = Network(stuck_layer=0).record(tmp_path, rules, **document)
    assert list(trial.tensor("Net_a0.weight").values(ModeKeys.TRAIN)) == [0, 50, 100, 150]
    assert trial.tensor_names(collection="layers") == ["b0_input_0", "b0_output_0"]
    assert evaluate(rules[0], trial).findings[0].where == "Net_a0.weight"
