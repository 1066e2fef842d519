"""Rank 1 has fewer batches and goes to the closing barrier while rank 0 still waits for its gradients.

kind: hang
ranks: 2
rank: 1
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.set_num_threads(1)
torch.manual_seed(4)
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
X = torch.randn(2048, 20)
Y = (X @ torch.randn(20, 4)).argmax(1)
model = nn.Sequential(nn.Linear(20, 64), nn.Tanh(), nn.Linear(64, 4))
model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)


def train(loader):
    for step, (x, y) in enumerate(loader):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        print(step, loss.item())


shard = TensorDataset(X.split(1100)[rank], Y.split(1100)[rank])  # blame
train(DataLoader(shard, batch_size=16, shuffle=True))
dist.barrier()  # blame
if rank == 0:
    torch.save(model.module.state_dict(), "model.pt")
dist.destroy_process_group()
