"""Verdicts, collections that a config asks for, SageMaker's rules, and scripts that train more than one model."""

import json
import sysconfig

import numpy as np
import pytest

from tensortap.core.config import RuleSpec
from tensortap.trials import create_trial, diagnose
from tensortap.trials.rules import evaluate
from tensortap.trials.rules.sagemaker import RULES
from tensortap.trials.rules.specs import built_in_rule
from tests.boosting.running import SCRIPTS, run, seen_in
from tests.support import REPOSITORY
from tests.support.cli import tensortap, write_script
from tests.support.offline import program
from tests.support.once import once


@pytest.fixture
def done(tmp_path_factory):
    script = SCRIPTS / "situations.py"
    return once(tmp_path_factory, "situations", lambda folder: run(script, folder, None, sysconfig.get_path("purelib")))


def problems(trial):
    return [finding for finding in diagnose(trial).findings if finding.is_problem]


def outcome_of(trial, rule, **parameters):
    return evaluate(built_in_rule(RuleSpec(rule, rule, parameters)), trial)


@pytest.mark.parametrize("name", ["overfits", "overfits_by_its_own_metric", "overfits_in_cross_validation"])
def test_overfitting_is_named_with_the_best_round(done, name):
    (finding,) = problems(done.trial(name))
    best = seen_in(done)[name]
    assert (finding.rule, finding.step) == ("trees_overfit", best)
    assert f"after round {best}, the best round (" in finding.message


@pytest.mark.parametrize(
    ("name", "rule", "where"),
    [
        ("leaks_with_no_evaluation_set", "feature_leaks_target", "refund"),
        ("repeats_rows_across_folds", "rows_in_both_sets", "test"),
        ("has_shuffled_labels", "trees_learn_nothing", "valid-logloss"),
        ("stands_still", "trees_learn_nothing", "valid-logloss"),
        ("hardly_moves_with_no_evaluation_set", "trees_learn_nothing", "learning_rate"),
    ],
)
def test_a_fault_is_the_only_problem(done, name, rule, where):
    assert [(finding.rule, finding.where) for finding in problems(done.trial(name))] == [(rule, where)]


@pytest.mark.parametrize("name", ["healthy", "goes_on_with_other_data", "predicts_a_quantile", "has_its_own_objective"])
def test_a_healthy_run_has_no_problem(done, name):
    assert problems(done.trial(name)) == []


def test_every_verdict_of_the_diagnosis_benchmark_is_right(tmp_path):
    result = run(REPOSITORY / "benchmarks" / "diagnosis" / "boosting.py", tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("name", ["by_a_name_imported_before", "by_a_name_from_an_earlier_recording"])
def test_train_is_recorded_however_it_was_imported(done, name):
    trial = done.trial(name)
    assert (trial.attempts, len(trial.steps()), trial.gaps, diagnose(trial).label) == (1, 10, [], "ok")


def test_a_model_in_another_thread_is_left_out_and_stated(done):
    trial = done.trial("in_two_threads")
    assert trial.tensor("valid_0-binary_logloss").series("value")[1].tolist() == seen_in(done)["in_two_threads"]
    assert [gap.what for gap in trial.gaps] == ["Models that were trained at the same time"]


def test_a_loop_over_update_says_why_it_is_not_recorded(done):
    assert "calls Booster.update itself" in str(diagnose(done.trial("in_its_own_loop")))


def test_a_network_that_follows_has_an_attempt_of_its_own(done):
    trees = done.trial("before_a_network", 0)
    network = done.trial("before_a_network", 1)
    assert (trees.attempts, len(trees.steps()), len(network.steps())) == (2, 10, 3)
    assert network.tensor_names(collection="gradients")
    assert not network.metadata.get("trainer")
    assert [gap.what for gap in network.gaps] == ["Models of lightgbm"]


def test_a_config_adds_shap_values_predictions_and_nodes(done):
    seen = seen_in(done)["with_collections"]
    trial = done.trial("with_collections")
    assert seen["saved"] == seen_in(done)["without_hook"]["saved"]
    assert (trial.gaps, trial.tensor("predictions").steps()) == ([], [0, 10, 20])
    for name in ("predictions", "labels"):
        np.testing.assert_allclose(trial.tensor(name).value(20), seen[name], rtol=1e-6)
    for feature, values in enumerate(seen["shap"].T[:-1]):
        np.testing.assert_allclose(trial.tensor(f"full_shap/f{feature}").value(20), values, atol=1e-6)
        np.testing.assert_allclose(trial.tensor(f"average_shap/f{feature}").value(20), values.mean(), atol=1e-6)
    assert trial.tensor("trees/Feature").value(20).tolist() == seen["splits"]


def test_the_hook_in_a_scikit_learn_class_that_is_pickled(done):
    seen = seen_in(done)
    assert seen["with_hook"] == seen["without_hook"]
    steps, losses = done.trial("with_hook").tensor("validation_0-logloss").series("value")
    assert (steps.tolist(), losses.tolist()) == ([0, 10, 20], seen["with_hook"]["losses"]["logloss"][::10])


def test_feature_importance_overweight_fires_above_its_threshold(done):
    trial = done.trial("with_collections")
    weights = seen_in(done)["with_collections"]["weight"]
    top = sorted(weights, key=weights.get)[-2:]
    share = sum(map(weights.get, top)) / sum(weights.values())
    (finding,) = outcome_of(trial, "FeatureImportanceOverweight", nfeatures=2, threshold=share - 0.01).findings
    assert sorted(finding.where.split(" and ")) == sorted(top)
    quiet = outcome_of(trial, "FeatureImportanceOverweight", nfeatures=2, threshold=share + 0.01)
    assert (quiet.findings, quiet.skipped) == ((), None)


@pytest.mark.parametrize(
    ("rule", "firing", "silent"),
    [
        ("TreeDepth", "healthy", "overfits"),
        ("Overfit", "overfits", "healthy"),
        ("Overtraining", "overfits", "healthy"),
        ("LossNotDecreasing", "stands_still", "healthy"),
    ],
)
def test_sagemakers_rules_tell_two_runs_apart(done, rule, firing, silent):
    assert outcome_of(done.trial(firing), rule).findings
    quiet = outcome_of(done.trial(silent), rule)
    assert (quiet.findings, quiet.skipped) == ((), None)


def test_confusion_counts_each_row_once(done):
    seen = seen_in(done)["with_collections"]
    findings = outcome_of(done.trial("with_collections"), "Confusion").findings
    right = np.mean(seen["predictions"][seen["labels"] == 0] <= 0.5)
    assert findings[0].message.startswith(f"Of {(seen['labels'] == 0).sum()} samples of class 0, {right:.0%} are")


def test_none_of_sagemakers_rules_crashes(done):
    trial = done.trial("with_collections")
    rules = [rule.__name__ for rule in RULES if rule.__name__ != "SimilarAcrossRuns"]
    assert [outcome.skipped for rule in rules if (outcome := outcome_of(trial, rule)).crashed] == []


def test_the_example_names_its_leak(tmp_path):
    example = REPOSITORY / "examples" / "leaky_feature" / "train.py"
    result = tensortap("run", "--out", tmp_path, example, program=program("boosting", "tensortap"))
    assert "The feature closing_fee probably leaks the target" in result.stderr


def test_each_model_of_parallel_processes_is_an_attempt(workspace):
    script = """
        import json, multiprocessing
        import lightgbm, numpy

        x = numpy.random.default_rng(0).normal(size=(400, 4))
        y = x.sum(axis=1)

        def fit(leaves):
            sets = [lightgbm.Dataset(x[:300], y[:300]), lightgbm.Dataset(x[300:], y[300:])]
            settings = {"num_leaves": leaves, "num_threads": 1, "verbose": -1}
            return leaves, lightgbm.train(settings, sets[0], 8, sets[1:]).best_score["valid_0"]["l2"]

        if __name__ == "__main__":
            with multiprocessing.Pool(2) as pool:
                losses = pool.map(fit, range(2, 8), chunksize=1)
            print(json.dumps([*losses, fit(9)]))
    """
    command = program("boosting", "tensortap")
    result = tensortap("run", "--out", "trial", write_script("search.py", script), program=command)
    trials = [create_trial("trial", attempt=number) for number in range(7)]
    found = [[one.metadata["trainer"]["num_leaves"], one.tensor("valid_0-l2").value(7).item()] for one in trials]
    assert [*sorted(found[:-1]), found[-1]] == json.loads(result.stdout)
    assert {(one.status, len(one.workers())) for one in trials} == {("completed", 1)}
    assert "Showing 1 of 7 models" in result.stderr
