"""A job for overhead.py to time: `workload.py xgboost|lightgbm ROWS ROUNDS`. It uses one thread."""

import hashlib
import importlib
import json
import sys

import numpy as np

library = importlib.import_module(sys.argv[1])
rows = int(sys.argv[2])
rounds = int(sys.argv[3])
random = np.random.default_rng(0)
x = random.normal(size=(rows + rows // 5, 40)).astype(np.float32)
y = (np.sin(2 * x).sum(1) + x[:, 0] * x[:, 1] + random.logistic(size=len(x)) > 0).astype(int)
sets = [(x[:rows], y[:rows]), (x[rows:], y[rows:])]

print("timing", flush=True)
if library.__name__ == "xgboost":
    model = library.XGBClassifier(n_estimators=rounds, learning_rate=0.1, subsample=0.8, n_jobs=1)
    saved = model.fit(*sets[0], eval_set=sets[1:], verbose=False).get_booster().save_raw()
else:
    train, valid = (library.Dataset(*one) for one in sets)
    settings = {"objective": "binary", "num_threads": 1, "force_col_wise": True, "verbose": -1}
    saved = library.train(settings, train, rounds, [valid]).model_to_string().encode()
print(json.dumps({"steps": rounds, "weights": hashlib.sha256(saved).hexdigest()}), flush=True)
