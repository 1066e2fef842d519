"""An ordinary fit with a prefetched dataset, a short validation each epoch and a CSV log.

kind: healthy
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
train = tf.data.Dataset.from_tensor_slices((X[:1920], Y[:1920])).shuffle(1920).batch(8).prefetch(2)
valid = tf.data.Dataset.from_tensor_slices((X[1920:], Y[1920:])).batch(128)
model = keras.Sequential([keras.Input((20,)), keras.layers.Dense(64, activation="relu"), keras.layers.Dense(4)])
model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
history = model.fit(train, validation_data=valid, epochs=6, callbacks=[keras.callbacks.CSVLogger("log.csv")], verbose=0)
print("accuracy", history.history["val_accuracy"][-1])
