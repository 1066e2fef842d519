"""Rank 1 reads its shard from a slower disk, and the other ranks wait for it in every backward pass.

kind: slow
ranks: 3
rank: 1
"""

import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(1)
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
X = torch.randn(2048, 20)
Y = (X @ torch.randn(20, 4)).argmax(1)
model = nn.Sequential(nn.Linear(20, 64), nn.Tanh(), nn.Linear(64, 4))
X, Y = X[rank::world], Y[rank::world]
model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
LATENCY = [0.001, 0.06, 0.001]


def next_batch():
    time.sleep(LATENCY[rank])  # blame
    idx = torch.randint(len(X), (64,))
    x, y = X[idx], Y[idx]
    return x, y


for _ in range(60):
    x, y = next_batch()  # blame
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
print(f"final loss {loss.item():.3f}")
dist.destroy_process_group()
