"""Records JAX with `record()`, and Keras on JAX, and prints what the trials hold."""

import json
import os

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["KERAS_BACKEND"] = "jax"

import jax
import keras
import numpy as np
from jax._src import api, pjit

from smdebug import modes
from tensortap.sdk import record

X = np.linspace(-1, 1, 16, dtype="float32").reshape(8, 2)


@jax.jit
def step(params):
    loss, gradients = jax.value_and_grad(lambda params: ((X @ params["w"] - 1) ** 2).mean())(params)
    return {"w": params["w"] - 0.1 * gradients["w"]}, loss


def patched():
    return jax.value_and_grad, api.value_and_grad, pjit._run_python_pjit


originals = patched()
params = {"w": np.ones(2, "float32")}
found = {}
for name in ("first", "second"):
    losses = []
    with record(name) as run:
        for _ in range(12):
            params, loss = step(params)
            losses.append(float(loss))
    params, _ = step(params)
    found[name] = [losses, run.trial.tensor("loss_output_0").series(mode=modes.TRAIN)[1].tolist()]
found["undone"] = patched() == originals

with record("keras") as run:
    model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1, name="only")], name="net")
    model.compile("sgd", "mse")
    model.fit(X, X[:, :1], batch_size=4, epochs=2, validation_data=(X[:4], X[:4, :1]), verbose=0)
found["keras"] = [run.trial.step_count(mode) for mode in (modes.TRAIN, modes.EVAL)]
found["keras_weights"] = run.trial.tensor_names(collection="weights")
print(json.dumps(found))
