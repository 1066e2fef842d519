"""The diagnosis and the commands, on what the real smdebug wrote."""

import pytest

from tensortap.core.config import RuleSpec
from tensortap.trials import create_trial, diagnose
from tensortap.trials.rules import evaluate
from tensortap.trials.rules.builtin import BUILT_IN_RULES
from tensortap.trials.rules.sagemaker import RULES
from tensortap.trials.rules.specs import built_in_rule
from tests.old_trials.conftest import NAMES, OF_NETWORKS, SAMPLES
from tests.support.cli import tensortap, tensortap_json

FAULTS = {
    "pytorch_killed": [("non_finite", 2, "fc2"), ("run_ended_badly", 3, "")],
    "pytorch_dead": [("dead_units", 0, "0")],
    "pytorch_workers": [("ranks_drift_apart", 1, "Two_Layers_fc1.weight, Two_Layers_fc2.weight")],
}


@pytest.mark.parametrize("name", OF_NETWORKS)
def test_the_diagnosis_finds_the_planted_faults_and_no_others(name):
    diagnosis = diagnose(SAMPLES / name)
    assert [(one.rule, one.step, one.where) for one in diagnosis.findings if one.is_problem] == FAULTS.get(name, [])
    assert {"missing_zero_grad", "repeated_batch"} <= {skipped.rule for skipped in diagnosis.skipped}


def test_a_trial_of_xgboost_is_judged_as_boosting(tmp_path):
    trial = create_trial(SAMPLES / "xgboost_overfit")
    (finding,) = diagnose(trial).findings
    assert (finding.rule, finding.step, finding.where) == ("trees_overfit", 0, "validation-logloss")
    assert "the best round that was saved" in finding.message
    depth = built_in_rule(RuleSpec("depth", "TreeDepth", {"depth": 3}))
    assert "has depth 2, less than 3" in evaluate(depth, trial).findings[0].message
    tensortap("report", trial.path, "--out", tmp_path / "report.html")
    assert "validation-logloss" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("name", NAMES)
def test_no_rule_crashes(name):
    trial = create_trial(SAMPLES / name)
    others = {"SimilarAcrossRuns": (trial.path,)}
    specs = [RuleSpec(kind.__name__, kind.__name__, other_trials=others.get(kind.__name__, ())) for kind in RULES]
    outcomes = [evaluate(rule, trial) for rule in (*BUILT_IN_RULES, *map(built_in_rule, specs))]
    assert [outcome.skipped for outcome in outcomes if outcome.crashed] == []


def test_ls_lists_the_trials_and_their_tensors():
    trials = {one["path"]: one for one in tensortap_json("ls", SAMPLES)["trials"]}
    assert list(trials) == [str(SAMPLES / name) for name in NAMES]
    assert trials[str(SAMPLES / "pytorch_everything")]["steps"] == {"train": 5, "eval": 1}
    tensors = {one["name"]: one for one in tensortap_json("ls", SAMPLES / "pytorch_reductions")["tensors"]}
    assert [tensors["Two_Layers_fc1.bias"][key] for key in ("kind", "shape", "has_values")] == ["bias", [4], False]
    assert [tensors["relu_output_0"][key] for key in ("shape", "statistics")] == [
        None,
        ["mean", "std", "l2", "abs_max"],
    ]


def test_show_and_diagnose():
    (loss,) = tensortap_json("show", SAMPLES / "mxnet_gluon")["losses"]
    assert loss["last"] < loss["first"]
    assert "words: metric, string, [2]" in tensortap("show", SAMPLES / "pytorch_everything", "words").stdout
    verdict = tensortap("diagnose", SAMPLES / "pytorch_dead", code=1).stdout
    assert "WARNING dead_units" in verdict
    assert "did not record whether the script succeeded" in verdict
