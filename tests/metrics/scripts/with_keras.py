"""Records a Keras model that has been built, compiled and trained already, and writes what it saw to seen.json."""

import gc
import json
import sys
from pathlib import Path

import keras
import numpy as np

from tensortap.sdk import record

sys.path.insert(0, str(Path(__file__).parents[2] / "notebook" / "scripts"))
import patched

x = np.random.default_rng(0).normal(size=(64, 8)).astype("float32")
y = x[:, :4].argmax(1)


class Extra(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs):
        logs["extra"] = epoch * 10


def build():
    keras.utils.set_random_seed(4)
    layers = keras.layers
    model = keras.Sequential(
        [keras.Input((8,)), layers.Dense(16, trainable=False), layers.Dropout(0.1), layers.Dense(4)]
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.1), loss, metrics=["accuracy"])
    fit(model, 1)
    return model


def fit(model, epochs):
    options = {"validation_data": (x, y), "callbacks": [Extra()], "shuffle": False, "verbose": 0}
    return model.fit(x, y, batch_size=16, epochs=epochs, **options).history


plain = build()
seen = {"plain": [fit(plain, epochs) for epochs in (3, 2, 1)]}
model = build()
before = patched.state()
seen["watched"] = []
for epochs in (3, 2):
    with record("fit"):
        seen["watched"].append(fit(model, epochs))
seen["watched"].append(fit(model, 1))
gc.collect()
seen["leftovers"] = patched.leftovers(before) + [name for name, one in vars(model).items() if patched.is_ours(one)]

if keras.backend.backend() == "tensorflow":
    import tensorflow as tf

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = model.loss(y, model(x, training=True))
        model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    seen["losses"] = []
    for steps in (3, 4, 5):
        with record("function"):
            seen["losses"].append([float(step()) for _ in range(steps)])
        step()
Path("seen.json").write_text(json.dumps(seen))
