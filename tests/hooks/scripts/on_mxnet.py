"""An injected script that uses the running hook, and then registers its model. It saves weights at every step."""

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon

import smdebug.mxnet as smd

hook, net = smd.get_hook(), gluon.nn.Dense(1, prefix="dense_")
net.initialize()
trainer = gluon.Trainer(net.collect_params(), "sgd")
for step in range(6):
    if step == 4:
        hook.register_block(net)
        hook.set_mode(smd.modes.TRAIN)
    with autograd.record():
        loss = net(mx.nd.ones((2, 3))) ** 2
    loss.backward()
    hook.save_scalar("step", step)
    trainer.step(2)

trial = smd.create_trial("trial")
assert (trial.workers(), trial.gaps) == (["worker_0"], [])
assert (trial.tensor("Dense_weight").steps(), trial.tensor("dense_weight").steps()) == ([0, 1, 2, 3], [4, 5])
assert [part.tolist() for part in trial.tensor("scalar/step").series()] == [list(range(6))] * 2
np.testing.assert_array_equal(trial.tensor("dense_weight").value(5), net.weight.data().asnumpy())
print("checked")
