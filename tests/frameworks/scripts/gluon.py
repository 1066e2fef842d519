"""MXNet's Gluon. Without tensortap, each step notes what the trial should hold."""

import mxnet as mx
import numpy as np
from cases import HEALTH, WATCHED, case, case_on_a_device, digest, expect, main
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

BATCH, STEPS = 16, 6
random = np.random.default_rng(0)
X = random.normal(size=(STEPS, BATCH, 3, 4, 4)).astype("float32")
Y = random.integers(0, 3, (STEPS, BATCH)).astype("float32")


class Net(nn.HybridBlock):
    """No layer is told its input's size, so all initialisation is deferred to the first call."""

    def __init__(self, noisy=False):
        super().__init__()
        self.noisy = noisy
        self.conv, self.norm = nn.Conv2D(3, 3, padding=1), nn.BatchNorm()
        self.drop, self.fc1, self.fc2 = nn.Dropout(0.25), nn.Dense(8, "relu"), nn.Dense(3)

    def hybrid_forward(self, F, x):
        print("ran in Python")
        x = x + F.random.normal_like(x) if self.noisy else x
        normal = self.norm(self.conv(x))
        return self.fc2(self.fc1(self.drop(normal * x + normal + F.tanh(normal))))


def start(model, contexts=None):
    mx.random.seed(0)
    np.random.seed(0)
    model.initialize(mx.init.Xavier(), ctx=contexts)
    return model


def note(model, step):
    for key, parameter in model._collect_params_with_prefix().items() if not WATCHED else ():
        if parameter.grad_req != "null":
            name = f"{type(model).__name__}_{key}"
            expect(name, step, parameter.list_data()[0].asnumpy())
            expect(f"gradient/{name}", step, sum(gradient.asnumpy() for gradient in parameter.list_grad()))


def finish(*models):
    weights = [p.list_data()[0].asnumpy() for model in models for p in model.collect_params().values()]
    print(digest([*weights, nd.random.normal(shape=4).asnumpy(), np.random.rand(4)]))


def loop(hybridize=None, noisy=False):
    model, criterion = start(Net(noisy)), gluon.loss.SoftmaxCrossEntropyLoss()
    if hybridize is not None:
        model.hybridize(**hybridize)
    schedule = mx.lr_scheduler.FactorScheduler(2, 0.5, base_lr=0.1)
    trainer = gluon.Trainer(
        model.collect_params(), "sgd", {"learning_rate": 0.1, "momentum": 0.9, "lr_scheduler": schedule}
    )
    for step in range(STEPS):
        x = nd.array(X[step])
        with autograd.record():
            output = model(x)
            loss = criterion(output, nd.array(Y[step]))
        loss.backward()
        note(model, step)
        if not (WATCHED or noisy):
            weight, bias = model.conv.weight.data(), model.conv.bias.data()
            inner = nd.Convolution(x, weight, bias, kernel=(3, 3), pad=(1, 1), num_filter=3).asnumpy()
            spread = np.sqrt(inner.var((0, 2, 3), keepdims=True) + 1e-5)
            gamma, beta = (p.data().asnumpy().reshape(1, 3, 1, 1) for p in (model.norm.gamma, model.norm.beta))
            expect("conv_output_0", step, inner)
            expect("norm_output_0", step, (inner - inner.mean((0, 2, 3), keepdims=True)) / spread * gamma + beta)
        gluon.utils.clip_global_norm([p.grad() for p in model.collect_params().values() if p.grad_req != "null"], 5)
        trainer.step(BATCH)
        for name, value in (("Net_input_0", x), ("Net_output_0", output), ("loss_output_0", loss.mean()[0])):
            expect(name, step, value.asnumpy().squeeze())
        expect("scalar/learning_rate", step, trainer.learning_rate)
    for step in range(2):
        output = model(nd.array(X[step]))
        expect("Net_output_0", step, output.asnumpy(), "EVAL")
        loss = criterion(output, nd.array(Y[step]))
        expect("SoftmaxCrossEntropyLoss_output_0", step, loss.asnumpy().mean(), "EVAL")
    finish(model)


def two_devices():
    contexts = [mx.cpu(0), mx.cpu(1)]
    model, criterion = start(nn.Dense(3), contexts), gluon.loss.SoftmaxCrossEntropyLoss()
    trainer = gluon.Trainer(model.collect_params(), "adam")
    for step in range(STEPS):
        shares = zip(*(gluon.utils.split_and_load(data[step], contexts) for data in (X, Y)), strict=True)
        with autograd.record():
            losses = [criterion(model(x), y) for x, y in shares]
        for loss in losses:
            loss.backward()
        note(model, step)
        expect("loss_output_0", step, np.mean([loss.asnumpy() for loss in losses]))
        trainer.step(BATCH)
    finish(model)


class Maker(nn.Dense):
    pass


def two_trainers():
    maker, judge = start(Maker(48)), start(nn.Dense(1))
    trainers = {model: gluon.Trainer(model.collect_params(), "adam") for model in (judge, maker)}
    for step in range(STEPS):
        for model, sign in ((judge, 1), (maker, -1)):
            with autograd.record():
                fake = maker(nd.random.normal(shape=(BATCH, 4)))
                loss = sign * nd.tanh(judge(fake.detach() if model is judge else fake))
            autograd.backward([loss])
            note(model, step)
            trainers[model].step(BATCH)
    finish(maker, judge)


def sparse():
    model = start(nn.Embedding(50, 4, sparse_grad=True))
    trainer = gluon.Trainer(model.collect_params(), "sgd")
    for step in range(STEPS):
        with autograd.record():
            loss = model(nd.array(np.abs(X[step] * 9).astype("int32"))).square()
        loss.backward()
        note(model, step)
        trainer.step(BATCH)
    finish(model)


case("plain", loop)
case("hybridized", loop, hybridize={})
case("static", loop, hybridize={"static_alloc": True, "static_shape": True})
case("noisy", loop, hybridize={}, noisy=True)
case("health", loop, HEALTH, hybridize={})
case_on_a_device(loop, "mxnet.backend._is_on_host", hybridize={})
case("two_devices", two_devices)
case("two_trainers", two_trainers)
case("sparse", sparse)

if __name__ == "__main__":
    main()
