"""The fine-tuning data is downloaded once, in 10 seconds, between two phases of training.

kind: healthy
"""

import time

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
Y = torch.randint(4, (2048,))
X = 0.6 * torch.randn(4, 20)[Y] + 0.8 * torch.randn(2048, 20)


def download(path):
    with open(path, "wb") as f:
        for chunk in X[1024:].chunk(40):
            time.sleep(0.25)
            f.write(chunk.numpy().tobytes())
    return torch.from_numpy(np.fromfile(path, dtype="float32")).view(-1, 20)


def train(inputs, targets):
    for _ in range(25):
        for idx in torch.randperm(len(inputs)).split(32):
            x, y = inputs[idx], targets[idx]
            loss = F.cross_entropy(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    print(f"final loss {loss.item():.3f}")


model = nn.Sequential(nn.Linear(20, 64), nn.Tanh(), nn.Linear(64, 4))
optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
train(X[:1024], Y[:1024])
train(download("finetune.bin"), Y[1024:])
