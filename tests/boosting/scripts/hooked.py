"""Programs for smdebug's XGBoost hook. They run under the real smdebug too, and keep what its trials give."""

import json
import pickle
from pathlib import Path

import numpy as np
import xgboost

from smdebug import SaveConfig
from smdebug.trials import create_trial
from smdebug.xgboost import Hook

random = np.random.RandomState(0)
x = random.normal(size=(300, 4)).round(3)
y = (2 * x[:, 0] - x[:, 1] + random.logistic(size=300) > 0).astype(int)
train = xgboost.DMatrix(x[:200], y[:200])
valid = xgboost.DMatrix(x[200:], y[200:])
np.savetxt("valid.csv", np.column_stack([y, x])[200:], "%g", ",")
PARAMS = {"objective": "binary:logistic", "max_depth": 3, "eta": 0.2, "subsample": 0.8}
EVERYTHING = "metrics losses hyperparameters predictions labels feature_importance average_shap full_shap trees"


def fit(callbacks):
    evals = [(train, "train"), (valid, "validation")]
    settings = {**PARAMS, "eval_metric": ["auc", "logloss"]}
    return xgboost.train(settings, train, 22, evals=evals, callbacks=callbacks, verbose_eval=False)


def from_json():
    collections = [{"CollectionName": "feature_importance", "CollectionParameters": {"save_interval": "4"}}]
    Path("hook.json").write_text(json.dumps({"LocalPath": "json", "CollectionConfigurations": collections}))
    return Hook.create_from_json_file("hook.json")


def everything():
    return Hook(
        "everything",
        save_config=SaveConfig(save_interval=7),
        include_collections=EVERYTHING.split(),
        hyperparameters=PARAMS,
        train_data=train,
        validation_data=(str(Path("valid.csv").absolute()), "csv"),
    )


plain = fit([])
seen = {"shap": plain.predict(train, pred_contribs=True)}
for name, make in {"defaults": lambda: Hook("defaults"), "json": from_json, "everything": everything}.items():
    hook = make()
    assert fit([hook]).save_raw() == plain.save_raw()
    hook._cleanup()
    trial = create_trial(name)
    seen[name] = {
        "values": {one: dict(trial.tensor(one).values()) for one in trial.tensor_names()},
        "members": {one: sorted(trial.tensor_names(collection=one)) for one in EVERYTHING.split()},
    }
Path("seen.pickle").write_bytes(pickle.dumps(seen, protocol=4))
