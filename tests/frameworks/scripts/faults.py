"""Runs with one fault each, and healthy ones, with no config. The same runs are built with Keras and with Gluon."""

import importlib.util

import numpy as np
from cases import HEALTH, case, main

BATCH, STEPS, BAD_STEP = 32, 200, 37
random = np.random.default_rng(0)
X = random.normal(size=(BATCH * STEPS, 16)).astype("float32")
Y = (X @ random.normal(size=(16, 4))).argmax(1)


def batches(x, y):
    return zip(np.split(x, len(x) // BATCH), np.split(y, len(y) // BATCH), strict=True)


def with_keras(x, y, widths, activation, scale, bias, rate, adam, softmax, odd, compiled, dropout, binary, kept):
    import keras

    class Odd(keras.layers.Layer):
        def call(self, hidden, x):
            return odd(keras.ops, hidden, x[:, :1])

    keras.backend.clear_session()
    keras.utils.set_random_seed(0)
    hidden = given = keras.Input([16])
    for number, width in enumerate(widths):
        starts = keras.initializers.VarianceScaling(scale**2), keras.initializers.Constant(bias * (number == 1))
        hidden = keras.layers.Dense(width, activation, True, *starts, name=f"fc{number}")(hidden)
    hidden = Odd(name="odd")(hidden, given) if odd else hidden
    hidden = keras.layers.Dropout(0.2)(hidden) if dropout else hidden
    model = keras.Model(given, keras.layers.Dense(4, "softmax" if softmax else None, name="head")(hidden))
    loss = "binary_crossentropy" if binary else keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    optimizer = (keras.optimizers.Adam if adam else keras.optimizers.SGD)(rate)
    model.compile(optimizer, loss, jit_compile=compiled)
    if kept == "loaded":
        model = keras.models.load_model("checkpoint.keras")
    if dropout == "off":
        own_loop(model, x, y)
    else:
        model.fit(x, y, batch_size=BATCH, shuffle=False, verbose=0)
    if kept == "saved":
        model.save("checkpoint.keras")


def own_loop(model, x, y):
    import tensorflow as tf

    @tf.function
    def step(inputs, labels):
        with tf.GradientTape() as tape:
            loss = model.loss(labels, model(inputs))
        model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    for batch in batches(x, y):
        step(*batch)


def with_gluon(x, y, widths, activation, scale, bias, rate, adam, softmax, odd, compiled, dropout, binary, kept):
    import mxnet as mx
    from mxnet.gluon import nn

    class Odd(nn.HybridBlock):
        def hybrid_forward(self, F, hidden, x):
            return odd(F, hidden, F.broadcast_like(F.slice_axis(x, 1, 0, 1), hidden))

    class Net(nn.HybridBlock):
        def __init__(self):
            super().__init__()
            for number, width in enumerate(widths):
                start = mx.init.Constant(bias * (number == 1))
                setattr(self, f"fc{number}", nn.Dense(width, activation, bias_initializer=start))
            self.odd, self.head = Odd() if odd else None, nn.Dense(4)
            self.drop = nn.Dropout(0.2) if dropout else None

        def hybrid_forward(self, F, x):
            hidden = x
            for number in range(len(widths)):
                hidden = getattr(self, f"fc{number}")(hidden)
            hidden = self.odd(hidden, x) if odd else hidden
            logits = self.head(self.drop(hidden) if dropout else hidden)
            return F.softmax(logits) if softmax else logits

    mx.random.seed(0)
    model, losses = Net(), mx.gluon.loss
    criterion = losses.SigmoidBCELoss(from_sigmoid=True) if binary else losses.SoftmaxCrossEntropyLoss()
    model.initialize(mx.init.Xavier("gaussian", "in", scale**2))
    model.hybridize(compiled)
    trainer = mx.gluon.Trainer(model.collect_params(), "adam" if adam else "sgd", {"learning_rate": rate})
    if kept == "loaded":
        model.load_parameters("checkpoint.params")
        trainer.load_states("checkpoint.states")
    for inputs, labels in batches(x, y):
        with mx.autograd.record(train_mode=dropout != "off"):
            loss = criterion(model(mx.nd.array(inputs)), mx.nd.array(labels))
        loss.backward()
        trainer.step(BATCH, ignore_stale_grad=True)
    if kept == "saved":
        model.save_parameters("checkpoint.params")
        trainer.save_states("checkpoint.states")


def run(name, x=X, y=Y, steps=60, config=HEALTH, **changes):
    x, y = x[: steps * BATCH], y[: steps * BATCH]
    usual = {"widths": [32, 32], "activation": "relu", "scale": 1.0, "bias": 0.0, "rate": 0.01, "adam": True}
    usual |= {"softmax": False, "odd": None, "compiled": False, "dropout": "", "binary": False, "kept": ""}
    case(name, with_gluon if importlib.util.find_spec("mxnet") else with_keras, config, x=x, y=y, **usual | changes)


def planted(value):
    x = X.copy()
    x[BAD_STEP * BATCH + 3, 0] = value
    return x


def logarithm(ops, hidden, x):
    return hidden + ops.log(x + 7) - 2


def root(ops, hidden, x):
    """Where x is -7, its value is 0 and its gradient is infinite."""
    return ops.sqrt((hidden + 1) * (x + 7)) - 3


def cut(ops, hidden, x):
    return hidden.detach() if hasattr(hidden, "detach") else ops.stop_gradient(hidden)


run("five_steps", steps=5, widths=[1024, 1024])
run("interrupted", steps=7, kept="saved", config={"LocalPath": "resumed"})
run("resumed", steps=3, kept="loaded")
run("healthy", steps=STEPS)
run("healthy_dropout", dropout="on")
run("healthy_sgd", adam=False, rate=0.1, activation="tanh", compiled=True)
run("healthy_deep", widths=[32] * 6, scale=1.4, rate=0.003)
run("dead_units", bias=-20.0)
run("vanishing", widths=[16] * 14, activation="sigmoid", scale=0.5, adam=False, rate=0.1)
run("exploding", widths=[32] * 10, scale=4.0, adam=False, rate=1e-7)
run("no_learning", steps=STEPS, rate=0.0)
run("unscaled", x=X * 1000 + 5000)
run("integers", x=(X * 40 + 128).clip(0, 255).astype("uint8"))
run("softmax", softmax=True)
run("no_sigmoid", y=np.eye(4, dtype="float32")[Y], binary=True)
run("cut_off", odd=cut)
run("dropout_off", dropout="off")
run("random_labels", steps=STEPS, y=random.permutation(Y), rate=0.001, scale=0.3)
run("nan_input", x=planted(np.nan))
run("nan_forward", x=planted(-8), odd=logarithm)
run("nan_forward_compiled", x=planted(-8), odd=logarithm, compiled=True)
run("nan_backward", x=planted(-7), odd=root)
run("nan_backward_compiled", x=planted(-7), odd=root, compiled=True, widths=[320, 320])


def between_models():
    import keras
    import tensorflow as tf

    first, second = (keras.Sequential([keras.Input([size]), keras.layers.Dense(4)]) for size in (16, 4))
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(second(tf.sqrt(first(X[:BATCH]))))
    variables = first.trainable_weights + second.trainable_weights
    keras.optimizers.SGD().apply(tape.gradient(loss, variables), variables)


def softmax_of_one():
    import keras

    model = keras.Sequential([keras.Input([16]), keras.layers.Dense(1, "softmax", name="head")])
    model.compile("adam", "binary_crossentropy")
    model.fit(X[: 4 * BATCH], Y[: 4 * BATCH] % 2, verbose=0)


def accumulating(clears):
    import mxnet as mx

    model = mx.gluon.nn.Dense(4)
    model.initialize()
    model.collect_params().setattr("grad_req", "add")
    trainer = mx.gluon.Trainer(model.collect_params(), "sgd", {"learning_rate": 0.1})
    for number, (inputs, labels) in enumerate(batches(X[: 20 * BATCH], Y[: 20 * BATCH])):
        with mx.autograd.record():
            loss = mx.gluon.loss.SoftmaxCrossEntropyLoss()(model(mx.nd.array(inputs)), mx.nd.array(labels))
        loss.backward()
        if number % 2:
            trainer.step(2 * BATCH)
            if clears:
                model.collect_params().zero_grad()


case("between_models", between_models, HEALTH)
case("softmax_of_one", softmax_of_one, HEALTH)
case("cleared", accumulating, HEALTH, clears=True)
case("not_cleared", accumulating, HEALTH, clears=False)

if __name__ == "__main__":
    main()
