"""Faulty runs, and runs in unusual surroundings. Each is recorded to a folder with its name."""

import pickle
import sys
import threading
from pathlib import Path

import lightgbm as lgb
import numpy as np
import xgboost as xgb
from lightgbm import train as imported_before

from smdebug.xgboost import Hook
from tensortap.sdk import record

random = np.random.default_rng(0)
x = random.normal(size=(1200, 5))
y = (x[:, 0] - x[:, 1] + random.logistic(size=1200) > 0).astype(int)
NAMES = ["age", "bill", "calls", "days", "extra"]
XGB = {"objective": "binary:logistic", "max_depth": 2}
LGB = {"objective": "binary", "num_leaves": 4, "verbose": -1}
QUIET = {"verbose_eval": False}
seen = {}


def situation(config=None):
    def run(work):
        with record(work.__name__, config):
            seen[work.__name__] = work()

    return run


def matrices(labels=y):
    train = xgb.DMatrix(x[:800], labels[:800], feature_names=NAMES)
    return [(train, "train"), (xgb.DMatrix(x[800:], labels[800:], feature_names=NAMES), "valid")]


def fit_lightgbm(train=None, **settings):
    sets = [lgb.Dataset(x[:800], y[:800]), lgb.Dataset(x[800:], y[800:])]
    return (train or lgb.train)({**LGB, **settings}, sets[0], 10, sets[1:])


@situation()
def healthy():
    evals = matrices()
    xgb.train({**XGB, "eta": 0.05}, evals[0][0], 40, evals=evals, **QUIET)


@situation()
def overfits():
    history = {}
    xgb.train({**XGB, "max_depth": 8}, matrices()[0][0], 60, evals=matrices(), evals_result=history, **QUIET)
    return int(np.argmin(history["valid"]["logloss"]))


@situation()
def overfits_by_its_own_metric():
    def distance(predicted, data):
        return "Distance", float(np.mean((predicted - data.get_label()) ** 2))

    history = {}
    settings = {**XGB, "max_depth": 8, "disable_default_eval_metric": True}
    evals = matrices()
    xgb.train(settings, evals[0][0], 60, evals=evals, evals_result=history, custom_metric=distance, **QUIET)
    return int(np.argmin(history["valid"]["Distance"]))


@situation()
def overfits_in_cross_validation():
    table = lgb.cv({**LGB, "num_leaves": 31, "learning_rate": 0.3}, lgb.Dataset(x, y), 50, nfold=3)
    return int(np.argmin(table["valid binary_logloss-mean"]))


@situation()
def leaks_with_no_evaluation_set():
    table = np.column_stack([x, y + 0.05 * x[:, 4]])
    lgb.train(LGB, lgb.Dataset(table, y, feature_name=[*NAMES, "refund"]), 10)


@situation()
def repeats_rows_across_folds():
    xgb.cv(XGB, xgb.DMatrix(np.tile(x, (2, 1)), np.tile(y, 2)), 10, nfold=3)


@situation()
def has_shuffled_labels():
    evals = matrices(random.permutation(y))
    xgb.train(XGB, evals[0][0], 30, evals=evals, **QUIET)


@situation()
def stands_still():
    evals = matrices()
    xgb.train({**XGB, "eta": 0}, evals[0][0], 30, evals=evals, **QUIET)


@situation()
def hardly_moves_with_no_evaluation_set():
    xgb.XGBClassifier(n_estimators=20, learning_rate=1e-6).fit(x, y)


@situation()
def goes_on_with_other_data():
    booster = None
    for scale in (1, 5):
        evals = matrices(scale * x[:, :3].sum(axis=1))
        booster = xgb.train({"max_depth": 2}, evals[0][0], 10, evals=evals, xgb_model=booster, **QUIET)


@situation()
def predicts_a_quantile():
    amounts = x[:, 0] + x[:, 1] + random.normal(size=len(x))
    settings = {**LGB, "objective": "quantile", "alpha": 0.95, "metric": "l2"}
    lgb.train(settings, lgb.Dataset(x[:800], amounts[:800]), 30, [lgb.Dataset(x[800:], amounts[800:])])


@situation()
def has_its_own_objective():
    def logistic(scores, data):
        probabilities = 1 / (1 + np.exp(-scores))
        return probabilities - data.get_label(), probabilities * (1 - probabilities)

    fit_lightgbm(objective=logistic, metric="binary_logloss", learning_rate=0.3)


@situation()
def by_a_name_imported_before():
    fit_lightgbm(imported_before)
    return lgb.train


kept_from_a_recording = seen.pop("by_a_name_imported_before")
fit_lightgbm(kept_from_a_recording)


@situation()
def by_a_name_from_an_earlier_recording():
    fit_lightgbm(kept_from_a_recording)


@situation()
def in_two_threads():
    def fit_another(env):
        if env.iteration == 3:
            thread = threading.Thread(target=fit_lightgbm, kwargs={"learning_rate": 0.5})
            thread.start()
            thread.join()

    history = {}
    sets = [lgb.Dataset(x[:800], y[:800]), lgb.Dataset(x[800:], y[800:])]
    lgb.train(LGB, sets[0], 10, sets[1:], callbacks=[fit_another, lgb.record_evaluation(history)])
    return history["valid_0"]["binary_logloss"]


@situation()
def in_its_own_loop():
    train = matrices()[0][0]
    xgb.Booster(XGB, [train]).update(train, 0)


ON_REQUEST = ("average_shap", "full_shap", "predictions", "labels", "trees", "feature_importance")


@situation({"CollectionConfigurations": [{"CollectionName": name} for name in ON_REQUEST]})
def with_collections():
    model = xgb.XGBClassifier(n_estimators=21, max_depth=2, subsample=0.8)
    model.fit(x[:800], y[:800], eval_set=[(x[800:], y[800:])], verbose=False)
    booster = model.get_booster()
    return {
        "saved": bytes(booster.save_raw()),
        "shap": booster.predict(xgb.DMatrix(x[:800]), pred_contribs=True),
        "predictions": model.predict_proba(x[800:])[:, 1],
        "labels": y[800:],
        "splits": booster.trees_to_dataframe().query("Tree == 20").Feature.tolist(),
        "weight": booster.get_score(importance_type="weight"),
    }


for name, callbacks in {"without_hook": [], "with_hook": [Hook("with_hook", include_collections=["losses"])]}.items():
    model = xgb.XGBClassifier(n_estimators=21, max_depth=2, subsample=0.8, callbacks=callbacks)
    model.fit(x[:800], y[:800], eval_set=[(x[800:], y[800:])], verbose=False)
    restored = pickle.loads(pickle.dumps(model))
    seen[name] = {"saved": bytes(restored.get_booster().save_raw()), "losses": model.evals_result()["validation_0"]}
    for hook in callbacks:
        hook.close()


@situation()
def before_a_network():
    fit_lightgbm()
    sys.path.append(sys.argv[1])  # where PyTorch is
    import torch

    network = torch.nn.Linear(5, 2)
    optimizer = torch.optim.SGD(network.parameters(), 0.5)
    for _ in range(3):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(torch.tensor(x).float()), torch.tensor(y)).backward()
        optimizer.step()
    fit_lightgbm()


Path("seen.pickle").write_bytes(pickle.dumps(seen))
