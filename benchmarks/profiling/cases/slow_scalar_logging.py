"""Every step sends each parameter's norm to a tracking service in a blocking call of its own.

kind: slow
"""

import json
import tempfile
import time

import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)


class Tracker:
    def __init__(self, stream):
        self.stream = stream

    def scalar(self, name, value, step):
        self.stream.write(json.dumps([name, value, step]) + "\n")
        time.sleep(0.008)  # blame


def fit(model, X, Y, tracker):
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    for step in range(100):
        idx = torch.randint(len(X), (64,))
        x, y = X[idx], Y[idx]
        loss = F.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        for name, parameter in model.named_parameters():
            tracker.scalar(name, parameter.norm().item(), step)  # blame
    print(f"final loss {loss.item():.3f}")


Y = torch.randint(4, (2048,))
X = 0.6 * torch.randn(4, 20)[Y] + 0.8 * torch.randn(2048, 20)
model = nn.Sequential(nn.Linear(20, 64), nn.Tanh(), nn.Linear(64, 4))
with tempfile.TemporaryFile("w") as stream:
    fit(model, X, Y, Tracker(stream))
