"""One convolutional network, trained by Keras's `fit`, by Gluon or by Flax, for other_frameworks.py to time.

python other_workloads.py keras|keras-xla|keras-tensorboard|mxnet|mxnet-hybridized|jax|jax-waiting STEPS
"""

import hashlib
import json
import sys
import tempfile

import numpy as np

BATCH, WARM_UP, WIDTHS = 64, 8, (32, 64, 128)
random = np.random.default_rng(0)
X, Y = random.normal(size=(4, BATCH, 32, 32, 3)).astype("float32"), random.integers(0, 10, (4, BATCH))


def with_keras(variant, steps):
    import keras
    import tensorflow as tf

    class Start(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            self.begun = getattr(self, "begun", 0) + 1
            if self.begun == WARM_UP + 1:
                print("timing", flush=True)

    class Histograms(keras.callbacks.TensorBoard):
        """The callback writes histograms of the weights only once an epoch. This asks it for them at every step."""

        def on_train_batch_end(self, batch, logs=None):
            self._log_weights(batch)

    keras.utils.set_random_seed(0)
    layers, stack = keras.layers, []
    for width in WIDTHS:
        stack += [layers.Conv2D(width, 3, padding="same"), layers.BatchNormalization(), layers.ReLU()]
        stack += [layers.MaxPool2D()]
    head = [layers.Flatten(), layers.Dense(256, "relu"), layers.Dense(10)]
    model = keras.Sequential([keras.Input(X.shape[2:]), *stack, *head])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(1e-4), loss, jit_compile=variant == "xla")
    with tempfile.TemporaryDirectory() as folder:
        callbacks = [Start(), *([Histograms(folder, write_graph=False)] if variant == "tensorboard" else [])]
        options = tf.data.Options()
        options.autotune.enabled = False  # or `fit` sometimes stands idle for up to a minute at its end
        batches = tf.data.Dataset.from_tensor_slices((X, Y)).repeat().with_options(options)
        model.fit(batches, steps_per_epoch=WARM_UP + steps, shuffle=False, verbose=0, callbacks=callbacks)
    return model.get_weights()


def with_mxnet(variant, steps):
    import mxnet as mx
    from mxnet.gluon import nn

    mx.random.seed(0)
    model, criterion = nn.HybridSequential(), mx.gluon.loss.SoftmaxCrossEntropyLoss()
    for width in WIDTHS:
        model.add(nn.Conv2D(width // 2, 3, padding=1), nn.BatchNorm(), nn.Activation("relu"), nn.MaxPool2D())
    model.add(nn.Dense(256, "relu"), nn.Dense(10))
    model.initialize()
    model.hybridize(variant == "hybridized")
    trainer = mx.gluon.Trainer(model.collect_params(), "adam", {"learning_rate": 1e-4})
    images, labels = mx.nd.array(X.transpose(0, 1, 4, 2, 3)), mx.nd.array(Y)
    for step in range(WARM_UP + steps):
        if step == WARM_UP:
            mx.nd.waitall()
            print("timing", flush=True)
        with mx.autograd.record():
            loss = criterion(model(images[step % 4]), labels[step % 4])
        loss.backward()
        trainer.step(BATCH)
    return [parameter.data().asnumpy() for parameter in model.collect_params().values()]


def with_jax(variant, steps):
    """`waiting` reads the loss at every step, so that no work on the host can hide behind the device's."""
    import jax
    import optax
    from flax import linen as nn
    from flax.training.train_state import TrainState

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            for width in WIDTHS:
                x = nn.avg_pool(nn.relu(nn.LayerNorm()(nn.Conv(width // 2, (3, 3))(x))), (2, 2), (2, 2))
            return nn.Dense(10)(nn.relu(nn.Dense(256)(x.reshape(len(x), -1))))

    def train_step(state, x, y):
        def loss_of(params):
            return optax.softmax_cross_entropy_with_integer_labels(state.apply_fn(params, x), y).mean()

        loss, gradients = jax.value_and_grad(loss_of)(state.params)
        return state.apply_gradients(grads=gradients), loss

    train_step = jax.jit(train_step, donate_argnums=0)
    state = TrainState.create(apply_fn=Net().apply, params=Net().init(jax.random.key(0), X[0]), tx=optax.adam(1e-4))
    for step in range(WARM_UP + steps):
        if step == WARM_UP:
            jax.block_until_ready(state)
            print("timing", flush=True)
        state, loss = train_step(state, X[step % 4], Y[step % 4])
        if variant == "waiting":
            float(loss)
    return jax.device_get(jax.tree.leaves(state.params))


if __name__ == "__main__":
    (framework, _, variant), steps = sys.argv[1].partition("-"), int(sys.argv[2])
    weights = {"keras": with_keras, "mxnet": with_mxnet, "jax": with_jax}[framework](variant, steps)
    digest = hashlib.sha256(b"".join(weight.tobytes() for weight in weights)).hexdigest()
    print(json.dumps({"steps": steps, "weights": digest}), flush=True)
