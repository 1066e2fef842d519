"""Trains a model in each usual way, one after another, and keeps the saved models and what the libraries reported."""

import contextlib
import io
import json
import pickle
import random
from pathlib import Path

import lightgbm as lgb
import numpy as np
import pandas as pd
import xgboost as xgb
from scipy import sparse

np.random.seed(0)
random.seed(0)
x = pd.DataFrame(np.random.normal(size=(900, 5)), columns=["age", "bill", "calls", "days", "extra"])
x["plan"] = pd.Categorical(np.random.choice(["a", "b", "c"], 900))
signal = (2 * x.age - x.bill + (x.plan == "b") + np.random.logistic(size=900)).to_numpy()
x.loc[::7, "days"] = np.nan
y = (signal > 0).astype(int)
three = np.digitize(signal, [-1, 1])
numbers = x.drop(columns="plan").to_numpy()
TRAIN = slice(600)
VALID = slice(600, None)
XGB = {"objective": "binary:logistic", "subsample": 0.7, "colsample_bynode": 0.7, "eval_metric": ["auc", "logloss"]}
LGB = {"objective": "binary", "subsample": 0.7, "subsample_freq": 1, "metric": ["auc", "binary_logloss"], "verbose": -1}


def matrices(labels=y):
    return [xgb.DMatrix(x[part], labels[part], enable_categorical=True) for part in (TRAIN, VALID)]


def datasets(labels=y):
    return [lgb.Dataset(x[part], labels[part]) for part in (TRAIN, VALID)]


def flat(history):
    return {f"{name}-{metric}": list(values) for name, metrics in history.items() for metric, values in metrics.items()}


def depth_of(node):
    children = node.get("children") or [node[side] for side in ("left_child", "right_child") if side in node]
    return 1 + max(map(depth_of, children)) if children else 0


def of_xgboost(booster, history):
    """The nodes are counted from a dump, which the recorder does not use."""
    nodes = booster.trees_to_dataframe()
    per_round = (nodes.Tree.max() + 1) // booster.num_boosted_rounds()
    depths = [depth_of(json.loads(tree)) for tree in booster.get_dump(dump_format="json")]
    splits = nodes[nodes.Feature != "Leaf"].groupby("Feature")
    return {
        "saved": bytes(booster.save_raw()) + booster.save_config().encode(),
        "metrics": flat(history),
        "depth": np.reshape(depths, (-1, per_round)).max(1).tolist(),
        "leaves": (nodes[nodes.Feature == "Leaf"].groupby(nodes.Tree // per_round).size() / per_round).tolist(),
        "importance": {
            "weight": splits.size().to_dict(),
            "gain": splits.Gain.mean().to_dict(),
            "total_gain": splits.Gain.sum().to_dict(),
            "cover": splits.Cover.mean().to_dict(),
            "total_cover": splits.Cover.sum().to_dict(),
        },
    }


def of_lightgbm(booster, history):
    trees = booster.dump_model(num_iteration=-1)["tree_info"]
    shapes = np.reshape(
        [(depth_of(tree["tree_structure"]), tree["num_leaves"]) for tree in trees],
        (-1, booster.num_model_per_iteration(), 2),
    )
    seen = {"saved": booster.model_to_string(), "metrics": flat(history)}
    seen |= {"depth": shapes[..., 0].max(1).tolist(), "leaves": shapes[..., 1].mean(1).tolist()}
    if len(shapes) == len(next(iter(seen["metrics"].values()))):
        booster.best_iteration = 0  # or the table ends there
        splits = booster.trees_to_dataframe().groupby("split_feature").split_gain
        seen["importance"] = {"weight": splits.size().to_dict(), "total_gain": splits.sum().to_dict()}
    return seen


def xgboost_train():
    train, valid = matrices()
    history = {}
    evals = [(train, "train"), (valid, "valid")]
    return of_xgboost(xgb.train(XGB, train, 200, evals=evals, evals_result=history, early_stopping_rounds=9), history)


def xgboost_classes():
    model = xgb.XGBClassifier(n_estimators=11, subsample=0.6, enable_categorical=True)
    model.fit(x[TRAIN], three[TRAIN], eval_set=[(x[TRAIN], three[TRAIN]), (x[VALID], three[VALID])])
    return {**of_xgboost(model.get_booster(), model.evals_result()), "pickled": pickle.dumps(model)}


def xgboost_pruned_dart():
    model = xgb.XGBRegressor(n_estimators=13, booster="dart", rate_drop=0.3, tree_method="exact", gamma=20)
    model.fit(numbers[TRAIN], signal[TRAIN], eval_set=[(numbers[VALID], signal[VALID])])
    return of_xgboost(model.get_booster(), model.evals_result())


def xgboost_goes_on():
    train, valid = (xgb.DMatrix(sparse.csr_matrix(np.nan_to_num(numbers[one])), y[one]) for one in (TRAIN, VALID))
    booster = None
    history = {"valid": {"auc": [], "logloss": []}}
    for _ in range(3):
        part = {}
        booster = xgb.train(XGB, train, 4, evals=[(valid, "valid")], evals_result=part, xgb_model=booster)
        for metric, values in part["valid"].items():
            history["valid"][metric] += values
    return of_xgboost(booster, history)


def xgboost_cv():
    table = xgb.cv(XGB, xgb.DMatrix(numbers, y), 12, nfold=3)
    return {"saved": table.to_csv(), "metrics": {n[:-5]: list(table[n]) for n in table if n.endswith("-mean")}}


def xgboost_linear():
    model = xgb.XGBRegressor(n_estimators=7, booster="gblinear", updater="coord_descent")
    model.fit(numbers[TRAIN], signal[TRAIN], eval_set=[(numbers[VALID], signal[VALID])])
    return {"saved": bytes(model.get_booster().save_raw()), "metrics": flat(model.evals_result())}


def xgboost_ranker():
    model = xgb.XGBRanker(n_estimators=6)
    groups = np.arange(900) // 10
    model.fit(
        numbers[TRAIN], y[TRAIN], qid=groups[TRAIN], eval_set=[(numbers[VALID], y[VALID])], eval_qid=[groups[VALID]]
    )
    return of_xgboost(model.get_booster(), model.evals_result())


def xgboost_two_targets():
    model = xgb.XGBRegressor(n_estimators=6, multi_strategy="multi_output_tree")
    targets = np.column_stack([signal, y])
    model.fit(numbers[TRAIN], targets[TRAIN], eval_set=[(numbers[VALID], targets[VALID])])
    return {"saved": bytes(model.get_booster().save_raw()), "metrics": flat(model.evals_result())}


def lightgbm_train():
    train, valid = datasets()
    history = {}
    callbacks = [lgb.record_evaluation(history), lgb.early_stopping(9), lgb.log_evaluation(5)]
    booster = lgb.train(LGB, train, 200, [train, valid], callbacks=callbacks, keep_training_booster=True)
    return {**of_lightgbm(booster, history), "orders": [callback.order for callback in callbacks]}


def lightgbm_classes():
    model = lgb.LGBMClassifier(n_estimators=11, colsample_bytree=0.6, verbose=-1)
    model.fit(x[TRAIN], three[TRAIN], eval_set=[(x[VALID], three[VALID])])
    return {**of_lightgbm(model.booster_, model.evals_result_), "pickled": pickle.dumps(model)}


def lightgbm_stops_by_its_settings():
    def hits(truth, predicted):
        calls.append(len(truth))
        return "hits", np.mean(abs(truth - predicted) < 2), True

    calls = []
    model = lgb.LGBMRegressor(n_estimators=300, early_stopping_round=6, boosting_type="goss", verbose=-1)
    model.fit(numbers[TRAIN], signal[TRAIN], eval_set=[(numbers[VALID], signal[VALID])], eval_metric=hits)
    return {"saved": model.booster_.model_to_string(), "metrics": flat(model.evals_result_), "calls": calls}


def lightgbm_cv():
    table = lgb.cv(LGB, lgb.Dataset(numbers, y), 12, nfold=3, eval_train_metric=True)
    means = {name[:-5].replace(" ", "-"): values for name, values in table.items() if name.endswith("-mean")}
    return {"saved": repr(table), "metrics": means}


def without_evaluation():
    model = lgb.LGBMRegressor(n_estimators=25, verbose=-1).fit(numbers, signal)
    return {"saved": model.booster_.model_to_string(), "metrics": {}}


PROGRAMS = [value for name, value in list(globals().items()) if name.startswith(("xgboost_", "lightgbm_", "without_"))]
seen = {}
for program in PROGRAMS:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        seen[program.__name__] = program()
    seen[program.__name__] |= {"printed": printed.getvalue(), "random": [np.random.rand(), random.random()]}
Path("seen.pickle").write_bytes(pickle.dumps(seen))
