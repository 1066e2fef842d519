"""The step number is passed to a tf.function as a Python integer, so it is traced again on every call.

kind: slow
framework: keras
"""

import keras
import numpy as np
import tensorflow as tf

tf.config.threading.set_intra_op_parallelism_threads(1)
tf.config.threading.set_inter_op_parallelism_threads(1)
keras.utils.set_random_seed(0)
X = np.random.randn(2048, 20).astype("float32")
Y = (X @ np.random.randn(20, 4)).argmax(1)
model = keras.Sequential([keras.Input((20,)), keras.layers.Dense(64, activation="relu"), keras.layers.Dense(4)])
optimizer = keras.optimizers.Adam(1e-2)
loss_fn = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


@tf.function
def train_step(x, y, step):  # blame
    with tf.GradientTape() as tape:
        noise = tf.random.normal(tf.shape(x)) * 0.1 / (1 + step)
        loss = loss_fn(y, model(x + noise, training=True))
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
    return loss


for step in range(25):
    idx = np.random.randint(len(X), size=64)
    loss = train_step(tf.constant(X[idx]), tf.constant(Y[idx]), step)  # blame
print(float(loss))
