"""Has the real smdebug write the trials in samples/, and what its own reader makes of each, as NAME.json.

    python make_samples.py pytorch|tensorflow|mxnet|xgboost

Run it with no network, in an environment that has smdebug 1.0.34 and not tensortap:

    pytorch      benchmarks/smdebug-requirements.txt
    tensorflow   Python 3.10, smdebug tensorflow-cpu==2.9.0 "numpy<1.24" pandas psutil requests six
    mxnet        Python 3.10, smdebug mxnet==1.9.1 protobuf==3.20.3 "numpy<1.24" pandas psutil requests six
    xgboost      benchmarks/smdebug-requirements.txt, with PYTHONPATH=tests/boosting/scripts/for_smdebug
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

SAMPLES = Path(__file__).parent / "samples"
X = np.random.RandomState(0).randn(4, 3).astype(np.float32)
Y = np.array([0, 1, 1, 0])


def _torch_run(steps, before_step=lambda step, hook, model: None, model=None, rank=0, **arguments):
    import torch

    import smdebug.pytorch as smd

    class Two_Layers(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.fc1, self.relu, self.fc2 = torch.nn.Linear(3, 4), torch.nn.ReLU(), torch.nn.Linear(4, 2)

        def forward(self, x):
            return self.fc2(self.relu(self.fc1(x)))

    torch.manual_seed(0)
    model, loss = (model or Two_Layers)(), torch.nn.CrossEntropyLoss()
    hook = smd.Hook(**{"save_config": smd.SaveConfig(save_interval=1), **arguments})
    hook.register_module(model)
    hook.register_loss(loss)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for step in range(steps):
        hook.set_mode(smd.modes.TRAIN)
        x, y = torch.tensor(X + rank), torch.tensor(Y)
        if before_step(step, hook, model) == "evaluate":
            hook.set_mode(smd.modes.EVAL)
            with torch.no_grad():
                loss(model(-x), y)
            continue
        optimizer.zero_grad()
        loss(model(x), y).backward()
        optimizer.step()
    hook.close()


def pytorch_everything(out):
    import smdebug.pytorch as smd

    def before_step(step, hook, model):
        if step == 2:
            hook.save_scalar("accuracy", 0.75)
            for dtype in ("float16", "float64", "uint8", "int32", "bool"):
                hook.save_tensor(dtype, np.arange(4).reshape(2, 2).astype(dtype))
            hook.save_tensor("words", np.array(["zero", "één"]))
        return "evaluate" if step == 3 else None

    schedule = {smd.modes.TRAIN: smd.SaveConfigMode(save_interval=2), smd.modes.EVAL: smd.SaveConfigMode(1)}
    _torch_run(6, before_step, out_dir=out, save_all=True, save_config=smd.SaveConfig(schedule))


def pytorch_reductions(out):
    import smdebug.pytorch as smd

    def before_step(step, hook, model):
        if step == 0:
            hook.get_collection("biases").reduction_config = smd.ReductionConfig(save_shape=True)
            hook.get_collection("relus").include("relu_output")

    reductions = smd.ReductionConfig(["mean", "std"], abs_reductions=["max"], norms=["l2"])
    collections = ["weights", "biases", "gradients", "relus"]
    _torch_run(3, before_step, out_dir=out, include_collections=collections, reduction_config=reductions)


def pytorch_killed(out):
    """A NaN enters at step 2, and the job is killed during step 3."""

    def before_step(step, hook, model):
        if step == 2:
            model.fc2.weight.data[0, 0] = float("nan")
        if step == 4:
            os.kill(os.getpid(), signal.SIGKILL)

    _torch_run(9, before_step, out_dir=out, include_collections=["weights"])


def pytorch_dead(out):
    """Its layers have numbers for names, and its ReLU is dead."""
    import torch

    import smdebug.pytorch as smd

    def model():
        layers = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.ReLU(inplace=True), torch.nn.Linear(8, 2))
        torch.nn.init.constant_(layers[0].bias, -9)
        return layers

    _torch_run(41, model=model, out_dir=out, save_all=True, save_config=smd.SaveConfig(save_interval=20))


def pytorch_workers(out):
    """Two ranks that never average their gradients."""
    import torch

    if "RANK" not in os.environ:
        with tempfile.TemporaryDirectory() as folder:
            variables = [{**os.environ, "RANK": rank, "MEET": f"file://{folder}/meet"} for rank in "01"]
            for rank in [subprocess.Popen([sys.executable, *sys.argv], env=one) for one in variables]:
                rank.wait()
        return
    rank = int(os.environ["RANK"])
    torch.distributed.init_process_group("gloo", os.environ["MEET"], rank=rank, world_size=2)
    _torch_run(3, rank=rank, out_dir=out, include_collections=["weights"], include_workers="all")


def _keras_model():
    import tensorflow as tf

    tf.keras.utils.set_random_seed(0)
    layers = tf.keras.layers
    return tf.keras.Sequential([layers.Dense(4, input_shape=(3,)), layers.ReLU(), layers.Dense(2)])


def tensorflow_fit(out):
    import tensorflow as tf

    import smdebug.tensorflow as smd

    model, hook = _keras_model(), smd.KerasHook(out, save_all=True, save_config=smd.SaveConfig(save_interval=2))
    loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(hook.wrap_optimizer(tf.keras.optimizers.Adam()), loss, ["accuracy"], run_eagerly=True)
    model.fit(X, Y, batch_size=2, epochs=2, validation_data=(-X, Y), callbacks=[hook], verbose=0)
    hook.close()


def tensorflow_tape(out):
    import tensorflow as tf

    import smdebug.tensorflow as smd

    model, optimizer = _keras_model(), tf.keras.optimizers.SGD(0.5)
    hook = smd.KerasHook(out, save_all=True, save_config=smd.SaveConfig(save_interval=1))
    hook.register_model(model)
    for _ in range(3):
        with hook.wrap_tape(tf.GradientTape()) as tape:
            loss = tf.reduce_mean(tf.keras.losses.sparse_categorical_crossentropy(Y, model(X), from_logits=True))
        optimizer.apply_gradients(zip(tape.gradient(loss, model.variables), model.variables, strict=True))
    hook.close()


def tensorflow_session(out):
    import tensorflow.compat.v1 as tf

    tf.disable_eager_execution()
    import smdebug.tensorflow as smd

    tf.set_random_seed(0)
    collections = ["weights", "biases", "gradients", "losses"]
    hook = smd.SessionHook(out, include_collections=collections, save_config=smd.SaveConfig(save_interval=1))
    logits = tf.layers.dense(tf.layers.dense(tf.constant(X), 4, tf.nn.relu), 2)
    loss = tf.losses.sparse_softmax_cross_entropy(Y, logits)
    train = hook.wrap_optimizer(tf.train.GradientDescentOptimizer(0.5)).minimize(loss)
    with tf.train.MonitoredSession(hooks=[hook]) as session:
        for _ in range(3):
            session.run([train, loss])
    hook.close()


def mxnet_gluon(out):
    import mxnet as mx

    import smdebug.mxnet as smd

    mx.random.seed(0)
    model, loss = mx.gluon.nn.HybridSequential(), mx.gluon.loss.SoftmaxCrossEntropyLoss()
    model.add(mx.gluon.nn.Dense(4, activation="relu"), mx.gluon.nn.Dense(2))
    model.initialize(mx.init.Xavier())
    hook = smd.Hook(out, save_all=True, save_config=smd.SaveConfig(save_interval=1))
    hook.register_block(model)
    hook.register_block(loss)
    hook.set_mode(smd.modes.TRAIN)
    trainer = mx.gluon.Trainer(model.collect_params(), "sgd", {"learning_rate": 0.5})
    for _ in range(3):
        with mx.autograd.record():
            losses = loss(model(mx.nd.array(X)), mx.nd.array(Y))
        losses.backward()
        trainer.step(4)
    hook.close()


def xgboost_overfit(out):
    """Its labels are so noisy that the first round is the best."""
    import xgboost

    import smdebug.xgboost as smd

    random = np.random.RandomState(0)
    x = random.normal(size=(80, 2))
    y = (x[:, 0] + random.logistic(size=80) > 0).astype(int)
    train, valid = xgboost.DMatrix(x[:60], y[:60]), xgboost.DMatrix(x[60:], y[60:])
    settings = {"objective": "binary:logistic", "max_depth": 2, "eta": 1.0}
    hook = smd.Hook(out, save_all=True, hyperparameters=settings, train_data=valid, validation_data=valid)
    xgboost.train(settings, train, 21, evals=[(train, "train"), (valid, "validation")], callbacks=[hook])
    hook.close()


def as_smdebug_reads(path):
    from smdebug.exceptions import SMDebugError
    from smdebug.trials import create_trial

    def maybe(read, *arguments, **options):
        try:
            return read(*arguments, **options)
        except SMDebugError:
            return None

    trial, records = create_trial(path), []
    for tensor in map(trial.tensor, trial.tensor_names()):
        for step, worker in [(one, by) for one in tensor.steps() for by in sorted(tensor.workers(one))]:
            value, reductions = maybe(tensor.value, step, worker=worker), tensor.reduction_values(step, worker=worker)
            records.append(
                [
                    *(tensor.name, step, worker, maybe(tensor.shape, step, worker=worker)),
                    None if value is None else [value.dtype.str, value.tobytes().hex()],
                    [[*key, float(number)] for key, number in reductions.items()],
                ]
            )
    return {
        "workers": trial.workers(),
        "steps": [[step, trial.mode(step).name, trial.mode_step(step)] for step in trial.steps()],
        "collections": {name: trial.tensor_names(collection=name) for name in sorted(trial.collections())},
        "records": records,
    }


if __name__ == "__main__":
    if len(sys.argv) == 3:
        globals()[sys.argv[1]](sys.argv[2])
    else:
        for name in [name for name in globals() if name.startswith(sys.argv[1])]:
            shutil.rmtree(SAMPLES / name, ignore_errors=True)
            subprocess.run([sys.executable, __file__, name, SAMPLES / name], check="killed" not in name)
            (SAMPLES / f"{name}.json").write_text(json.dumps(as_smdebug_reads(str(SAMPLES / name))))
