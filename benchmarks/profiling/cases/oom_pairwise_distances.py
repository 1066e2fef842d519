"""After healthy training, the nearest-neighbour evaluation broadcasts all pairs at once and asks for 1 GB.

kind: oom
"""

import resource

import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(4)
Y = torch.randint(4, (2048,))
X = 0.6 * torch.randn(4, 20)[Y] + 0.8 * torch.randn(2048, 20)


def neighbour_accuracy(embeddings, labels):
    distances = (embeddings[:, None] - embeddings[None]).pow(2).sum(-1)  # blame
    distances.fill_diagonal_(float("inf"))
    return (labels[distances.argmin(1)] == labels).float().mean().item()


model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 4))
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
with open("/proc/self/statm") as f:
    limit = int(f.read().split()[0]) * resource.getpagesize() + 500 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
for _ in range(1500):
    idx = torch.randint(len(X), (64,))
    x, y = X[idx], Y[idx]
    loss = F.cross_entropy(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"final loss {loss.item():.3f}")
with torch.no_grad():
    print(neighbour_accuracy(model[:2](X), Y))
