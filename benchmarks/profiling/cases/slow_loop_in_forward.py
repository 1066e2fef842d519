"""One layer of the model smooths its input with Python loops over rows and columns instead of one tensor operation.

kind: slow
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(4)


class Mixer(nn.Module):
    def forward(self, h):
        rows = []
        for row in h:  # blame
            rows.append(torch.stack([0.9 * row[j] + 0.1 * row[j - 1] for j in range(len(row))]))  # blame
        return torch.stack(rows)


Y = torch.randint(4, (2048,))
X = 0.6 * torch.randn(4, 20)[Y] + 0.8 * torch.randn(2048, 20)
model = nn.Sequential(Mixer(), nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
for _ in range(160):
    idx = torch.randint(len(X), (64,))
    x, y = X[idx], Y[idx]
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
print(f"final loss {loss.item():.3f}")
