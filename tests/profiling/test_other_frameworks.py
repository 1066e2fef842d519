"""The profile under Keras, TensorFlow and MXNet, where samples of the stacks give the phases."""

import json

from tensortap.trials import create_trial
from tensortap.trials.profile.summary import profile
from tests.frameworks import running
from tests.profiling.support import marked, problems, write

KERAS = """
    import time
    import keras, numpy as np, tensorflow as tf
    X = np.random.default_rng(0).normal(size=(32, 16)).astype("float32")
    Y = X[:, :4].argmax(1)
    class Batches(keras.utils.PyDataset):
        def __len__(self):
            return 30
        def __getitem__(self, index):
            time.sleep(0.1)  # loader
            return X, Y
    @tf.function  # traced
    def scaled(x, step):
        traces.append(step)
        return x * step
    class Log(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            time.sleep(0.1)  # callback
            scaled(X, min(batch, 9))
    def fit(*data, **options):
        model = keras.Sequential([keras.Input((16,)), keras.layers.Dense(4)])
        model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        model.fit(*data, verbose=0, **options)
    traces = []
    fit(Batches())
    fit(X, Y, batch_size=1, callbacks=[Log()])
    print(len(traces))
"""
MXNET = """
    import time
    import mxnet as mx
    from mxnet import autograd, gluon
    class Rows(gluon.data.Dataset):
        def __len__(self):
            return 96
        def __getitem__(self, index):
            time.sleep(0.02)  # here
            return mx.nd.ones(4) * index / 96, index % 2
    net = gluon.nn.Dense(2)
    net.initialize()
    trainer = gluon.Trainer(net.collect_params(), "sgd")
    for x, y in gluon.data.DataLoader(Rows(), 4):
        with autograd.record():
            loss = gluon.loss.SoftmaxCrossEntropyLoss()(net(x), y)
        loss.backward()
        trainer.step(4)
"""


def run(extra, folder, code, **parameters):
    script = write(folder, code, "")
    (folder / "config.json").write_text(json.dumps({"LocalPath": "trial", "HookParameters": parameters}))
    return script, running.run(extra, script, cwd=folder, TENSORTAP_CONFIG="config.json").stdout


def test_keras_a_slow_pipeline_a_slow_callback_retracing_and_detailed_steps(tmp_path):
    script, printed = run("tensorflow", tmp_path, KERAS, profile_start_step=3)
    first, second = (create_trial(tmp_path / "trial", attempt=attempt) for attempt in (0, 1))
    assert problems(first)["slow_data_loading"].where == f"__getitem__ at {marked(script, 'loader')}"
    (worker,) = profile(second).workers
    assert (worker["steps"], worker["functions"][0]["place"]) == (32, marked(script, "callback"))
    traced = worker["recompilations"][0]
    assert (traced["function"], traced["count"]) == (f"scaled at {marked(script, 'traced')}", int(printed))
    assert traced["reason"].startswith("step was ")
    assert {"recompilation", "slow_code"} == set(problems(second))
    assert list((tmp_path / "trial/tensorboard/profile").rglob("*.xplane.pb"))


def test_mxnet_a_slow_loader(tmp_path):
    script, _ = run("mxnet", tmp_path, MXNET)
    assert problems(tmp_path / "trial")["slow_data_loading"].where == f"__getitem__ at {marked(script)}"
