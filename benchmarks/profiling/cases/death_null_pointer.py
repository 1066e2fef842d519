"""Rank 2 dies of a segmentation fault when it reads a missing tag through a null pointer.

kind: death
ranks: 3
rank: 2
"""

import ctypes
import resource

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
model = nn.Sequential(nn.Linear(20, 64), nn.GELU(), nn.Linear(64, 4))
X, Y = X[rank::world], Y[rank::world]
model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
tags = {0: ctypes.c_int(7), 1: ctypes.c_int(9)}


def shard_version(shard):
    address = ctypes.addressof(tags[shard]) if shard in tags else 0
    return ctypes.c_int.from_address(address).value  # blame


resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
for step in range(1, 201):
    idx = torch.randint(len(X), (64,))
    x, y = X[idx], Y[idx]
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    if step % 80 == 0:
        print(step, loss.item(), shard_version(rank))
dist.destroy_process_group()
