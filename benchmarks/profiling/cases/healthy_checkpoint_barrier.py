"""Rank 0 spends 10 seconds on one checkpoint upload while rank 1 waits at a barrier, and then both go on.

kind: healthy
ranks: 2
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
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)


def upload(path, parts=20):
    with open(path, "rb") as source, open("remote.pt", "wb") as target:
        for _ in range(parts):
            target.write(source.read(1024))
            target.flush()
            time.sleep(0.5)


for step in range(300):
    idx = torch.randint(len(X), (64,))
    x, y = X[idx], Y[idx]
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    if step == 200:
        if rank == 0:
            torch.save(model.module.state_dict(), "model.pt")
            upload("model.pt")
        dist.barrier()
print(f"final loss {loss.item():.3f}")
dist.destroy_process_group()
