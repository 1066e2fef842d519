"""Trains a small Flax NNX classifier on 8x8 images of digits. It knows nothing of tensortap."""

import argparse

import optax
from flax import nnx
from sklearn.datasets import load_digits

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--lr", type=float, default=0.01)
args = parser.parse_args()

digits = load_digits()
images = (digits["data"] / 16).astype("float32")
labels = digits["target"]


class Net(nnx.Module):
    def __init__(self, rngs):
        self.fc1 = nnx.Linear(64, 32, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.fc2 = nnx.Linear(32, 10, rngs=rngs)

    def __call__(self, x):
        return self.fc2(self.dropout(nnx.relu(self.fc1(x))))


def loss_fn(model, x, y):
    return optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()


@nnx.jit(donate_argnums=(0, 1))
def train_step(model, optimizer, x, y):
    loss, gradients = nnx.value_and_grad(loss_fn)(model, x, y)
    optimizer.update(model, gradients)
    return loss


@nnx.jit
def eval_step(model, x, y):
    return loss_fn(model, x, y), (model(x).argmax(1) == y).mean()


model = Net(nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.adam(args.lr), wrt=nnx.Param)
for epoch in range(args.epochs):
    model.train()
    for start in range(0, 1500, 50):
        train_step(model, optimizer, images[start : start + 50], labels[start : start + 50])
    model.eval()
    loss, accuracy = eval_step(model, images[1500:], labels[1500:])
    print(f"epoch {epoch}: held-out loss {loss:.3f}, accuracy {accuracy:.3f}")
