"""The XGBoost estimator, with a script as SageMaker's script mode has them."""

import json

import numpy as np
import pytest

from tensortap.sdk import CollectionConfig, DebuggerHookConfig, Rule, XGBoost, rule_configs
from tensortap.trials import diagnose
from tests.support.cli import write_script
from tests.support.images import BUILD_SECONDS, built_image
from tests.support.jobs import archive, trial_of

SCRIPT = """
    import argparse, json, os
    import pandas, xgboost

    parser = argparse.ArgumentParser()
    parser.add_argument("--num_round", type=int)
    parser.add_argument("--max_depth", type=int)
    options = parser.parse_args()
    table = pandas.read_csv(os.environ["SM_CHANNEL_TRAIN"] + "/table.csv")
    y = table.pop("label")
    model = xgboost.XGBClassifier(n_estimators=options.num_round, max_depth=options.max_depth, n_jobs=1)
    model.fit(table[:300], y[:300], eval_set=[(table[300:], y[300:])], verbose=False)
    model.save_model(os.environ["SM_MODEL_DIR"] + "/model.json")
    with open(os.environ["SM_MODEL_DIR"] + "/history.json", "w") as file:
        json.dump(model.evals_result(), file)
"""


def test_arguments_are_in_sagemakers_order_and_the_version_in_its_form(workspace):
    job = XGBoost(write_script("train.py", SCRIPT), "1.7-1", None, {"num_round": 5}, "py3", instance_type="local")
    assert (job.framework_version, job.hyperparameters()["num_round"]) == ("1.7", 5)
    assert job.training_image_uri().startswith("tensortap-xgboost:")


@pytest.mark.docker
@pytest.mark.timeout(BUILD_SECONDS + 300)
def test_a_job_runs_in_the_image_with_sagemakers_rules(workspace):
    random = np.random.default_rng(0)
    x = random.normal(size=(400, 3))
    y = x[:, 0] + random.logistic(size=400) > 0
    (workspace / "data").mkdir()
    np.savetxt("data/table.csv", np.column_stack([y, x, y]), "%g", ",", header="label,a,b,c,refund", comments="")
    rules = [
        Rule.sagemaker(rule_configs.feature_importance_overweight()),
        Rule.sagemaker(rule_configs.tree_depth(), rule_parameters={"depth": "1"}),
        Rule.sagemaker(rule_configs.create_xgboost_report()),
    ]
    job = XGBoost(
        write_script("train.py", SCRIPT),
        image_uri=built_image("xgboost"),
        instance_type="local",
        hyperparameters={"num_round": 21, "max_depth": 2},
        debugger_hook_config=DebuggerHookConfig(collection_configs=[CollectionConfig("average_shap")]),
        rules=rules,
    )
    job.fit({"train": f"file://{workspace}/data"})

    trial = trial_of(job)
    files = archive(job.model_data)
    losses = json.loads(files["history.json"])["validation_0"]["logloss"]
    assert "model.json" in files
    assert trial.tensor("validation_0-logloss").value(20) == losses[20]
    assert trial.tensor("predictions").steps() == [0, 5, 10, 15, 20]
    assert trial.tensor("average_shap/refund").steps() == [0, 10, 20]
    summary = job.latest_training_job.rule_job_summary()
    assert {one["RuleConfigurationName"]: one["RuleEvaluationStatus"] for one in summary} == {
        "FeatureImportanceOverweight": "IssuesFound",
        "TreeDepth": "NoIssuesFound",
        "CreateXgboostReport": "NoIssuesFound",
    }
    first = diagnose(trial).findings[0]
    assert (first.rule, first.where) == ("feature_leaks_target", "refund")
