"""A callback runs model.predict on the whole validation set after every training batch.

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


class Progress(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        predictions = self.model.predict(X[1536:], verbose=0)  # blame
        self.accuracy = (predictions.argmax(1) == Y[1536:]).mean()


model = keras.Sequential([keras.Input((20,)), keras.layers.Dense(64, activation="relu"), keras.layers.Dense(4)])
model.compile(keras.optimizers.Adam(1e-2), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
progress = Progress()
model.fit(X[:1536], Y[:1536], batch_size=64, epochs=2, callbacks=[progress], verbose=0)
print("accuracy", progress.accuracy)
