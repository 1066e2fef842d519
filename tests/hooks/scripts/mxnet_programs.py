"""Programs written against smdebug's MXNet hook."""

import mxnet as mx
from mxnet import autograd, gluon
from programs import main, program

import smdebug.mxnet as smd
from smdebug.mxnet.hook import Hook


def network(hook):
    mx.random.seed(0)
    net = gluon.nn.HybridSequential(prefix="net_")
    with net.name_scope():
        net.add(gluon.nn.Dense(4, activation="relu"), gluon.nn.BatchNorm(), gluon.nn.Dense(3))
    net.initialize()
    loss = gluon.loss.SoftmaxCrossEntropyLoss(prefix="softmaxcrossentropyloss0_")
    hook.register_block(net)
    hook.register_hook(loss)
    return net, loss


def train(hook, net, loss, steps):
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.1})
    for step in range(steps):
        x, y = mx.nd.random.normal(shape=(5, 2)), mx.nd.array([0, 1, 2, 1, 0])
        hook.save_tensor("first_row", x[0])
        with autograd.record():
            value = loss(net(x), y)
        value.backward()
        trainer.step(5)
        if step == 0:
            hook.save_scalar("mean", value.mean().asscalar())
    return hook


@program
def everything(out_dir):
    hook = Hook(out_dir, save_all=True, save_config=smd.SaveConfig(save_interval=2))
    hook.set_mode(smd.modes.TRAIN)
    return train(hook, *network(hook), 5)


@program
def one_block(out_dir):
    reductions = smd.ReductionConfig(["min"], ["max"], save_raw_tensor=False)
    hook = Hook(
        out_dir, save_config=smd.SaveConfig(save_steps=[1]), include_collections=["block", "weights", "default"]
    )
    net, loss = network(hook)
    smd.get_hook().get_collection("block").add_block_tensors(net[2], inputs=True, outputs=True)
    hook.get_collection("weights").reduction_config = reductions
    return train(hook, net, loss, 3)


@program
def hybridized(out_dir):
    collections = ["weights", "biases", "gradients", "default"]
    hook = Hook(out_dir, save_config=smd.SaveConfig(save_interval=1), include_collections=collections)
    net, loss = network(hook)
    net.hybridize()
    return train(hook, net, loss, 2)


if __name__ == "__main__":
    main()
