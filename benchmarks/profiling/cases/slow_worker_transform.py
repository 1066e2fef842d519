"""One of three transforms waits on an outside converter for each sample, and two workers cannot keep up.

kind: slow
"""

import time

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.set_num_threads(1)
torch.manual_seed(4)
X = torch.randn(2048, 20)
Y = (X @ torch.randn(20, 4)).argmax(1)


def jitter(x):
    return x + 0.02 * torch.randn_like(x)


def resample(x):
    time.sleep(0.004)  # blame
    return x.half().float()


def clip(x):
    return x.clamp(-4, 4)


class Clips(TensorDataset):
    def __getitem__(self, i):
        x, y = super().__getitem__(i)
        for transform in (jitter, resample, clip):
            x = transform(x)
        return x, y


model = nn.Sequential(nn.Linear(20, 64), nn.Tanh(), nn.Linear(64, 4))
optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
for x, y in DataLoader(Clips(X, Y), batch_size=32, shuffle=True, num_workers=2):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
print(f"final loss {loss.item():.3f}")
