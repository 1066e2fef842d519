"""What the test scripts share: a small model, and a notebook for the values that they compute themselves."""

import hashlib
import os
import pickle
import random
import sys

import numpy as np
import torch
from torch import nn

STEPS = 4
LOSS = "CrossEntropyLoss_output_0"


class Net(nn.Module):
    def __init__(self, dropout=0.2):
        super().__init__()
        self.fc1, self.act, self.drop, self.fc2 = nn.Linear(6, 9), nn.ReLU(), nn.Dropout(dropout), nn.Linear(9, 3)

    def forward(self, x):
        return self.fc2(self.drop(self.act(self.fc1(x))))


def batch(size=8):
    return torch.randn(size, 6), torch.randint(3, (size,))


def array(tensor):
    tensor = tensor.detach()
    tensor = tensor.to_dense() if tensor.is_sparse else tensor
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).clone().numpy()


class Truth:
    def __init__(self):
        self.values, self.models, self.facts = {}, [], {}

    def put(self, name, step, value, mode="TRAIN"):
        self.values[name, mode, step] = array(value) if isinstance(value, torch.Tensor) else np.asarray(value)

    def parameters(self, step, model, name="Net", scale=1.0, gradients=True):
        """Call it between backward and the update."""
        self.models += [] if any(model is known for known in self.models) else [model]
        for key, parameter in model.named_parameters():
            self.put(f"{name}_{key}", step, parameter)
            if gradients and parameter.grad is not None:
                self.put(f"gradient/{name}_{key}", step, parameter.grad * (1 / scale))

    def train(self, model, optimizer=None, steps=range(STEPS), name="Net", data=batch, call=None):
        """The plain loop."""
        optimizer = optimizer or torch.optim.Adam(model.parameters(), lr=0.01)
        for step in steps:
            x, y = data()
            optimizer.zero_grad()
            loss = nn.CrossEntropyLoss()((call or model)(x), y)
            loss.backward()
            self.put(LOSS, step, loss)
            self.parameters(step, model, name)
            optimizer.step()
        return optimizer

    def digest(self):
        tensors = [value for model in self.models for value in model.state_dict().values()]
        tensors = [tensor.to_local() if hasattr(tensor, "to_local") else tensor for tensor in tensors]
        state = [array(tensor).tobytes() for tensor in (*tensors, torch.get_rng_state())]
        generators = repr((random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]))
        return hashlib.sha256(b"".join(state) + generators.encode()).hexdigest()


def main(cases):
    """`SCRIPT CASE` prints a digest of the weights and all generators, and leaves the values in the working folder."""
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)
    truth, rank = Truth(), os.environ.get("RANK", "0")
    path = os.path.abspath(f"truth{rank}.pickle")
    cases[sys.argv[1]](truth)
    sys.stdout.write(f"rank {rank} {truth.digest()} {truth.facts}\n")
    with open(path, "wb") as file:
        pickle.dump(truth.values, file)
