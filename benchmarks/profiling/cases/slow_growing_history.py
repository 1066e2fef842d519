"""The running accuracy is recomputed over every prediction so far, so each step takes longer than the last.

kind: slow
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(3)


class Scoreboard:
    def __init__(self):
        self.pairs = []

    def update(self, predictions, targets):
        self.pairs.extend(zip(predictions.tolist(), targets.tolist(), strict=True))

    def value(self):
        return np.mean([np.equal(p, t) for p, t in self.pairs])  # blame


Y = torch.randint(4, (2048,))
X = 0.6 * torch.randn(4, 20)[Y] + 0.8 * torch.randn(2048, 20)
model = nn.Sequential(nn.Linear(20, 64), nn.GELU(), nn.Linear(64, 4))
optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
board = Scoreboard()
for _ in range(300):
    idx = torch.randint(len(X), (64,))
    x, y = X[idx], Y[idx]
    logits = model(x)
    loss = F.cross_entropy(logits, y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    board.update(logits.argmax(1), y)
    accuracy = board.value()  # blame
print(loss.item(), accuracy)
