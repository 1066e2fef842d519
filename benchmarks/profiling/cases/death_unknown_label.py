"""Rank 1 raises a KeyError on a misspelt label in its shard, and rank 0 then loses its peer.

kind: death
ranks: 2
rank: 1
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

torch.set_num_threads(1)
torch.manual_seed(0)
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
Y = torch.randint(4, (2048,))
X = 0.6 * torch.randn(4, 20)[Y] + 0.8 * torch.randn(2048, 20)
CLASSES = {"cat": 0, "dog": 1, "bird": 2, "fish": 3}
labels = [list(CLASSES)[i] for i in Y]
labels[1901] = "Dog "


def encode(rows):
    targets = [CLASSES[labels[i]] for i in rows]  # blame
    return X[rows], torch.tensor(targets)


model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 4))
model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
for x, y in DataLoader(range(rank, len(X), world), batch_size=16, collate_fn=encode):
    loss = F.cross_entropy(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"final loss {loss.item():.3f}")
dist.destroy_process_group()
