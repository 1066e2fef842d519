"""Trains in three parts, and waits for a file before the second and the third. The second has a NaN."""

import os
import time

import torch
from torch import nn


def wait_for(name):
    deadline = time.monotonic() + 120
    while not os.path.exists(name) and time.monotonic() < deadline:
        time.sleep(0.02)


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
optimizer, criterion = torch.optim.SGD(model.parameters(), lr=0.01), nn.MSELoss()
for step in range(80):
    if step == 60:
        wait_for("second")
    x = torch.randn(512, 8)
    optimizer.zero_grad()
    criterion(model(x * (float("nan") if step == 70 else 1)), x.sum(1, keepdim=True)).backward()
    optimizer.step()
wait_for("third")
