"""Trains a small Gluon classifier on 8x8 images of digits. It knows nothing of tensortap."""

import argparse
import os

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon, nd


class Net(gluon.HybridBlock):
    def __init__(self):
        super().__init__()
        self.fc1 = gluon.nn.Dense(32, "relu")
        self.dropout = gluon.nn.Dropout(0.1)
        self.fc2 = gluon.nn.Dense(10)

    def hybrid_forward(self, F, images):
        return self.fc2(self.dropout(self.fc1(images)))


parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--data", default=os.environ.get("SM_CHANNEL_TRAIN"), help="a folder that holds digits.npz")
args = parser.parse_args()

if args.data:
    digits = np.load(os.path.join(args.data, "digits.npz"))
else:
    from sklearn.datasets import load_digits

    digits = load_digits()
images, labels = nd.array(digits["data"] / 16), nd.array(digits["target"])

mx.random.seed(0)
np.random.seed(0)
model = Net()
model.initialize(mx.init.Xavier())
model.hybridize()
criterion = gluon.loss.SoftmaxCrossEntropyLoss()
trainer = gluon.Trainer(model.collect_params(), "sgd", {"learning_rate": 0.5})

for epoch in range(args.epochs):
    for batch in np.random.permutation(1500).reshape(-1, 50):
        with autograd.record():
            loss = criterion(model(images[batch]), labels[batch])
        loss.backward()
        trainer.step(len(batch))
    accuracy = (model(images[1500:]).argmax(1) == labels[1500:]).mean().asscalar()
    print(f"epoch {epoch}: loss {loss.mean().asscalar():.4f}, test accuracy {accuracy:.1%}")

if folder := os.environ.get("SM_MODEL_DIR"):
    model.save_parameters(os.path.join(folder, "model.params"))
