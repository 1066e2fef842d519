"""The same programs with and without tensortap."""

import re

import numpy as np
import pytest

from tensortap.trials import diagnose
from tests.boosting.running import SCRIPTS, run, seen_in
from tests.support.cli import tensortap, tensortap_json
from tests.support.once import once

NAMES = re.findall(r"^def ((?:xgboost|lightgbm|without)_\w+)", (SCRIPTS / "programs.py").read_text(), re.MULTILINE)


@pytest.fixture
def recorded(tmp_path_factory):
    return once(tmp_path_factory, "boosting", lambda folder: run(SCRIPTS / "programs.py", folder, {}))


@pytest.fixture
def plain(tmp_path_factory):
    return once(tmp_path_factory, "boosting-plain", lambda folder: run(SCRIPTS / "programs.py", folder))


def trial_of(recorded, name):
    return recorded.trial("trial", NAMES.index(name))


@pytest.mark.parametrize("name", NAMES)
def test_models_output_and_random_state_are_the_same(recorded, plain, name):
    assert seen_in(recorded)[name] == seen_in(plain)[name]


@pytest.mark.parametrize("name", NAMES[:-1])
def test_the_trial_holds_what_the_library_reported(recorded, plain, name):
    seen = seen_in(plain)[name]
    trial = trial_of(recorded, name)
    assert (trial.status, trial.gaps) == ("completed", [])
    assert set(trial.tensor_names(collection="metrics")) == set(seen["metrics"])
    assert set(trial.tensor_names(collection="losses")) == {
        metric for metric in seen["metrics"] if not re.search("auc|ndcg|hits", metric)
    }
    for metric, expected in seen["metrics"].items():
        steps, values = trial.tensor(metric).series("value")
        assert (steps.tolist(), values.tolist()) == (list(range(len(expected))), expected)
    last = trial.steps()[-1]
    for shape in {"depth", "leaves"} & set(seen):
        steps, values = trial.tensor(f"trees/{shape}").series("value")
        assert {0, 1, 2, 4, last} <= set(steps.tolist())
        assert values.tolist() == [seen[shape][step] for step in steps]
    for kind, scores in seen.get("importance", {}).items():
        for feature, score in scores.items():
            share = trial.tensor(f"feature_importance/{kind}/{feature}").value(last)
            np.testing.assert_allclose(share, score / sum(scores.values()), rtol=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_a_healthy_run_gets_no_warning_and_few_rules_are_skipped(recorded, name):
    diagnosis = diagnose(trial_of(recorded, name))
    assert [finding for finding in diagnosis.findings if finding.is_problem] == []
    assert len(diagnosis.skipped) <= 4
    assert [skipped for skipped in diagnosis.skipped if "failed" in skipped.reason] == []


def test_a_model_with_no_evaluation_set_says_what_could_not_be_checked(recorded):
    trial = trial_of(recorded, "without_evaluation")
    assert [gap.what for gap in trial.gaps] == ["Losses and metrics"]
    assert trial.tensor("trees/leaves").steps()[-1] == 24
    assert "trees_overfit" in {skipped.rule for skipped in diagnose(trial).skipped}


def test_each_model_has_its_own_settings(recorded):
    assert trial_of(recorded, "xgboost_train").metadata["trainer"].items() >= {"subsample": 0.7, "eta": 0.3}.items()
    assert trial_of(recorded, "xgboost_pruned_dart").metadata["trainer"]["booster"] == "dart"
    assert "eta" not in trial_of(recorded, "lightgbm_train").metadata["trainer"]


def test_compare_ranks_by_the_held_out_loss_and_the_report_draws_it(recorded, plain, tmp_path):
    rows = {row["attempt"]: row for row in tensortap_json("compare", recorded.folder / "trial")["trials"]}
    metrics = seen_in(plain)["xgboost_train"]["metrics"]
    assert rows[0]["eval_loss"] == metrics["valid-logloss"][-1]
    tensortap("report", recorded.folder / "trial", "--attempt", 0, "--out", tmp_path / "report.html")
    assert "valid-logloss" in (tmp_path / "report.html").read_text()
