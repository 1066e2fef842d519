"""Training pauses once for an honest evaluation of 10 seconds against a simulator, and then goes on.

kind: healthy
"""

import time

import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(3)
Y = torch.randint(4, (2048,))
X = 0.6 * torch.randn(4, 20)[Y] + 0.8 * torch.randn(2048, 20)


@torch.no_grad()
def evaluate(model, inputs, targets):
    model.eval()
    correct = 0
    for x, y in zip(inputs.split(4), targets.split(4), strict=True):
        time.sleep(0.1)
        correct += (model(x).argmax(1) == y).sum().item()
    model.train()
    return correct / len(inputs)


test_x, test_y, X, Y = X[:400], Y[:400], X[400:], Y[400:]
model = nn.Sequential(nn.Linear(20, 64), nn.GELU(), nn.Linear(64, 4))
optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
for step in range(2000):
    idx = torch.randint(len(X), (64,))
    x, y = X[idx], Y[idx]
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    if step == 1500:
        print("accuracy", evaluate(model, test_x, test_y))
print(f"final loss {loss.item():.3f}")
