"""The digits example's training, written out again with no tensortap and no hooks, to say what a trial must hold."""

import sys

import numpy as np
import torch
from torch import nn
from torch.nn import functional

data, epochs, out = np.load(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
images, labels = torch.tensor(data["data"] / 16, dtype=torch.float32), torch.tensor(data["target"])
torch.manual_seed(0)
fc1, fc2 = nn.Linear(64, 32), nn.Linear(32, 10)
parameters = {
    f"Net_{name}.{part}": getattr(layer, part)
    for name, layer in (("fc1", fc1), ("fc2", fc2))
    for part in ("weight", "bias")
}
optimizer = torch.optim.SGD(parameters.values(), lr=0.1, momentum=0.9)

history = {}
for _ in range(epochs):
    for batch in torch.randperm(1500).split(50):
        optimizer.zero_grad()
        hidden = fc1(images[batch])
        active = functional.relu(hidden)
        logits = fc2(functional.dropout(active, 0.1))
        loss = functional.cross_entropy(logits, labels[batch])
        loss.backward()
        seen = {
            **parameters,
            **{f"gradient/{name}": parameter.grad for name, parameter in parameters.items()},
            "fc1_input_0": images[batch],
            "fc1_output_0": hidden,
            "relu_output_0": active,
            "fc2_output_0": logits,
            "CrossEntropyLoss_output_0": loss,
        }
        for name, tensor in seen.items():
            history.setdefault(name, []).append(tensor.detach().numpy().copy())
        optimizer.step()
np.savez(out, **{name: np.stack(values) for name, values in history.items()})
