"""Graphs that run in sessions, and on TensorFlow 2.15 an Estimator."""

import tempfile

import numpy as np
import tensorflow.compat.v1 as tf
from cases import HEALTH, WATCHED, case, digest, expect, main

BATCH, STEPS, RATE = 16, 6, 0.125
random = np.random.default_rng(0)
X = random.normal(size=(STEPS, BATCH, 12)).astype("float32")
Y = random.normal(size=(STEPS, BATCH, 1)).astype("float32")
NAMES = "first", "table"


def network(x, y):
    first, table = tf.get_variable(NAMES[0], [12, 8]), tf.get_variable(NAMES[1], [5, 8])
    hidden = tf.nn.dropout(tf.tanh(x @ first), rate=0.25) * tf.gather(table, tf.cast(x[:, 0] > 0, tf.int32))
    return tf.reduce_mean(tf.square(tf.reduce_sum(hidden, 1, keepdims=True) - y)), [first, table]


class Differences(tf.train.SessionRunHook):
    """With plain SGD, the gradient is the change in the weights, divided by the rate."""

    def __init__(self, loss, variables, step):
        self.loss, self.variables, self.step = loss, variables, step

    def before_run(self, context):
        self.before, self.number = context.session.run([self.variables, self.step])
        return tf.train.SessionRunArgs(self.loss)

    def after_run(self, context, values):
        expect("loss_output_0", self.number, values.results)
        expect("scalar/learning_rate", self.number, RATE)
        for name, before, after in zip(NAMES, self.before, context.session.run(self.variables), strict=True):
            expect(name, self.number, before)
            expect(f"gradient/{name}", self.number, (before - after) / RATE)


def train_op_and_hooks(x, y):
    (loss, variables), step = network(x, y), tf.train.get_or_create_global_step()
    train_op = tf.train.GradientDescentOptimizer(RATE).minimize(loss, step)
    return loss, variables, train_op, [] if WATCHED else [Differences(loss, variables, step)]


def monitored():
    with tf.Graph().as_default():
        tf.set_random_seed(0)
        x, y = tf.placeholder(tf.float32, [None, 12]), tf.placeholder(tf.float32, [None, 1])
        _, variables, train_op, hooks = train_op_and_hooks(x, y)
        noise = tf.random.normal([4])  # its seed depends on how many operations came before
        with tf.train.MonitoredTrainingSession(hooks=hooks) as session:
            for step in range(STEPS):
                print(session.run({"train": tf.nest.flatten(train_op)}, {x: X[step], y: Y[step]}))
            print(digest(session._tf_sess().run([*variables, noise])))


def classifier(scale=1.0, bias=0.0, softmax=False, bad_step=None, steps=STEPS):
    """Two dense layers with momentum. What is expected is worked out in NumPy."""
    inputs = np.random.default_rng(1).normal(size=(steps, 2 * BATCH, 12)).astype("float32")
    labels, inputs = inputs[..., :3].argmax(-1), scale * inputs
    if bad_step:
        inputs[bad_step] *= 1e37
    with tf.Graph().as_default():
        tf.set_random_seed(0)
        x, y = tf.placeholder(tf.float32, [None, 12]), tf.placeholder(tf.int64, [None])
        kernels = [tf.get_variable("fc1/kernel", [12, 16]), tf.get_variable("fc2/kernel", [16, 3])]
        offset = tf.get_variable("fc1/bias", [16], initializer=tf.constant_initializer(bias))
        logits = tf.nn.relu(tf.nn.bias_add(x * (100 if bad_step else 1) @ kernels[0], offset)) @ kernels[1]
        given = tf.nn.softmax(logits) if softmax else logits
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels=y, logits=given))
        optimizer = tf.train.MomentumOptimizer(RATE / scale**2 / (1e4 if bad_step else 1), 0.5)
        train_op = optimizer.minimize(loss)
        variables = [kernels[0], offset, optimizer.get_slot(offset, "momentum")]
        with tf.train.SingularMonitoredSession() as session:
            for step in range(steps):
                kernel, offsets, momentum = session.run(variables)
                expect("Graph_input_0", step, inputs[step])
                expect("fc1_output_0", step, np.maximum(inputs[step] @ kernel + offsets, 0))
                expect("optimizer/fc1/bias/Momentum", step, momentum)
                session.run(train_op, {x: inputs[step], y: labels[step]})
            expect("loss_output_0", 0, session.run(loss, {x: inputs[0], y: labels[0]}), "EVAL")
            print(digest(session.run(kernels)))


def tangled(update, as_left):
    """Gradients that are sums and products, which the graph's optimizer may reorder with those of the update."""
    with tf.Graph().as_default():
        tf.set_random_seed(0)
        x, y = tf.placeholder(tf.float32, [BATCH, 12]), tf.placeholder(tf.float32, [BATCH, 1])
        shapes = {"filter": [3, 3, 1, 8], "bias": [8], "gain": [BATCH, 96], "kernel": [96, 1]}
        variables = [tf.get_variable(name, shape) for name, shape in shapes.items()]
        image = tf.nn.conv2d(tf.reshape(x, [BATCH, 3, 4, 1]), variables[0], [1, 1, 1, 1], "SAME")
        hidden = tf.reshape(tf.nn.relu(tf.nn.bias_add(image, variables[1])), [BATCH, 96]) * (variables[2] * 0.7)
        penalty = sum(0.013 * tf.nn.l2_loss(variable) for variable in variables[:2])
        loss = tf.reduce_mean(tf.square(hidden @ variables[3] + tf.tanh(hidden) @ variables[3] - y)) + penalty
        gradients = tf.gradients(loss, variables)
        train_op = update(list(zip(gradients, variables, strict=True)))
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            for step in range(STEPS):
                for name, gradient in zip(shapes, session.run(gradients, {x: X[step], y: Y[step]}), strict=True):
                    if name in as_left:
                        expect(f"gradient/{name}", step, gradient)
                session.run(train_op, {x: X[step], y: Y[step]})
            print(digest(session.run(variables)))


def by_hand(pairs):
    return [tf.assign_sub(variable, 0.03 * gradient) for gradient, variable in pairs]


def resumed():
    with tf.Graph().as_default():
        step = tf.train.get_or_create_global_step()
        train_op = tf.train.GradientDescentOptimizer(RATE).minimize(network(X[0], Y[0])[0], step)
        with tf.train.SingularMonitoredSession() as session:
            session.run(step.initializer, {step.initializer.inputs[1]: 40})
            session.run(train_op)


def decayed(pairs):
    return tf.train.AdamOptimizer().apply_gradients((gradient + variable, variable) for gradient, variable in pairs)


def estimator():
    import tensorflow

    api = tensorflow.estimator

    def model(features, labels, mode):
        if mode == api.ModeKeys.EVAL:
            metrics = {"label": tf.metrics.mean(labels)}
            return api.EstimatorSpec(mode, loss=tf.reduce_sum(labels * 3), eval_metric_ops=metrics)
        loss, _, train_op, hooks = train_op_and_hooks(features, labels)
        return api.EstimatorSpec(mode, loss=loss, train_op=train_op, training_hooks=hooks)

    with tempfile.TemporaryDirectory() as folder:
        trained = api.Estimator(model, folder, api.RunConfig(tf_random_seed=0))
        for _ in range(2):
            trained.train(lambda: tf.data.Dataset.from_tensor_slices((X, Y)), steps=STEPS // 2)
        print(trained.evaluate(lambda: tf.data.Dataset.from_tensor_slices((X, Y))))
        for step, labels in enumerate(Y):
            expect("loss_output_0", step, 3 * labels.sum(), "EVAL")
        print(digest(map(trained.get_variable_value, NAMES)))


def canned():
    import tensorflow

    api, column = tensorflow.estimator, tf.feature_column.numeric_column("x", [12])
    with tempfile.TemporaryDirectory() as folder:
        trained = api.DNNRegressor([8], [column], folder, dropout=0.2, config=api.RunConfig(tf_random_seed=0))
        trained.train(lambda: tf.data.Dataset.from_tensor_slices(({"x": X}, Y)))
        print(digest(map(trained.get_variable_value, trained.get_variable_names())))


case("monitored", monitored)
case("classifier", classifier)
case("healthy", classifier, HEALTH, steps=100)
case("dead_units", classifier, HEALTH, steps=100, bias=-20.0)
case("unscaled_inputs", classifier, HEALTH, steps=100, scale=200.0)
case("softmax_before_loss", classifier, HEALTH, steps=100, softmax=True)
case("non_finite", classifier, HEALTH, steps=20, bad_step=11)
case("by_hand", tangled, update=by_hand, as_left=("filter", "bias", "gain", "kernel"))
case("decayed", tangled, update=decayed, as_left=("gain",))
case("resumed", resumed)
case("estimator", estimator)
case("canned", canned)

if __name__ == "__main__":
    main()
