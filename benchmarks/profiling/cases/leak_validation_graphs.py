"""Validation losses are computed with gradients on and kept in a list, so each keeps its whole graph alive.

kind: leak
"""

import time

import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
X = torch.randn(2048, 20)
Y = (X @ torch.randn(20, 4)).argmax(1)
model = nn.Sequential(nn.Linear(20, 512), nn.ReLU(), nn.Linear(512, 4))
optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
val_x, val_y, X, Y = X[:512], Y[:512], X[512:], Y[512:]
curve = []
for _ in range(400):
    idx = torch.randint(len(X), (64,))
    x, y = X[idx], Y[idx]
    loss = F.cross_entropy(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    curve.append(F.cross_entropy(model(val_x), val_y))  # blame
    time.sleep(0.005)
print(f"best validation loss {min(curve).item():.3f}")
