"""A script for MultiWorkerMirroredStrategy. It trains by Keras's `fit`, then by a loop of its own."""

import hashlib
import json
import os

os.environ["TF_USE_LEGACY_KERAS"] = "1"  # the `fit` of Keras 3 fails under this strategy, with or without tensortap

import numpy as np
import tensorflow as tf
import tf_keras as keras

strategy = tf.distribute.MultiWorkerMirroredStrategy()
rank = strategy.cluster_resolver.task_id
keras.utils.set_random_seed(0)
generator = np.random.default_rng(0)
x = generator.normal(size=(48, 4)).astype("float32")
data = tf.data.Dataset.from_tensor_slices((x, x.sum(1, keepdims=True))).batch(8)
with strategy.scope():
    model = keras.Sequential([keras.layers.Dense(3, "tanh", input_shape=(4,)), keras.layers.Dense(1)], name="net")
    optimizer = keras.optimizers.Adam(0.05)
    model.compile(optimizer, "mse")
model.fit(data, verbose=0)


@tf.function
def step(inputs, targets):
    with tf.GradientTape() as tape:
        loss = tf.nn.compute_average_loss(tf.square(model(inputs, training=True) - targets))
    optimizer.apply_gradients(
        zip(tape.gradient(loss, model.trainable_variables), model.trainable_variables, strict=True)
    )
    return loss


losses = [strategy.run(step, batch) for batch in strategy.experimental_distribute_dataset(data)]
report = {
    "config": json.loads(os.environ["TF_CONFIG"]),
    "losses": [float(strategy.experimental_local_results(loss)[0]) for loss in losses],
    "weights": hashlib.sha256(b"".join(weight.tobytes() for weight in model.get_weights())).hexdigest(),
}
with open(os.path.join(os.environ["SM_MODEL_DIR"], "report.json"), "w") as file:
    json.dump(report, file)
