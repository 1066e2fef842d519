"""Programs written against smdebug's TensorFlow hooks."""

import os
import sys

import numpy as np
import tensorflow as tf
from programs import main, program

import smdebug.tensorflow as smd

v1 = tf.compat.v1
if "PEER_PACKAGES" in os.environ:  # the real one looks for this class, which variables had in older TensorFlows
    sys.modules["tensorflow.compat.v1"].Variable = tf.Variable
X = np.random.default_rng(0).normal(size=(12, 3)).astype(np.float32)
Y = X.sum(axis=1, keepdims=True)


def network():
    tf.keras.backend.clear_session()
    tf.keras.utils.set_random_seed(0)
    layers = [tf.keras.layers.Dense(4, "relu", name="hidden"), tf.keras.layers.Dense(1, name="last")]
    return tf.keras.Sequential([tf.keras.Input((3,)), *layers])


def sgd():
    return tf.keras.optimizers.legacy.SGD(0.1)


@program
def fit(out_dir):
    hook = smd.KerasHook(
        out_dir, save_config=smd.SaveConfig(save_interval=2), include_collections=["weights", "biases"]
    )
    model, optimizer = network(), sgd()
    assert hook.wrap_optimizer(optimizer) is optimizer
    model.compile(optimizer, "mse", metrics=["mae"])
    model.fit(X, Y, batch_size=3, epochs=2, shuffle=False, callbacks=[hook], verbose=0)
    model.evaluate(X, Y, batch_size=4, callbacks=[hook], verbose=0)
    model.predict(X, batch_size=6, callbacks=[hook], verbose=0)
    return hook


@program
def tape(out_dir):
    collections = ["weights", "biases", "gradients"]
    hook = smd.KerasHook(out_dir, save_config=smd.SaveConfig(save_interval=2), include_collections=collections)
    model, optimizer = network(), sgd()
    for _ in range(3):
        with hook.wrap_tape(tf.GradientTape()) as tape:
            loss = tf.reduce_mean((model(X) - Y) ** 2)
        gradients = tape.gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
        hook.record_tensor_value(tensor_name="root", tensor_value=tf.sqrt(loss))
    return hook


@program
def session(out_dir):
    with tf.Graph().as_default():
        collections = ["gradients", "picked"]
        hook = smd.SessionHook(out_dir, save_config=smd.SaveConfig(save_interval=2), include_collections=collections)
        hook.get_collection("picked").include("^scope/hidden:")
        x, unfed = v1.placeholder(tf.float32, (None, 3)), v1.placeholder(tf.float32)
        with v1.name_scope("scope"):
            weight = tf.Variable([[1.0], [2.0], [3.0]], name="weight")
            hidden = tf.matmul(x, weight, name="hidden")
        loss = tf.reduce_mean((hidden - Y) ** 2, name="loss")
        hook.add_to_collection("losses", [loss, tf.add(loss, unfed, name="needs_a_feed")])
        update = hook.wrap_optimizer(v1.train.GradientDescentOptimizer(0.1)).minimize(loss)
        with v1.train.MonitoredSession(hooks=[hook]) as monitored:
            for mode, fetch in [(smd.modes.TRAIN, update)] * 3 + [(smd.modes.EVAL, loss)] * 3:
                hook.set_mode(mode)
                monitored.run(fetch, {x: X})
    return hook


if __name__ == "__main__":
    main()
