"""Both ranks accumulate gradients over batches of random size, so each is sometimes last and neither lags.

kind: healthy
ranks: 2
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(4)
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
X = torch.randn(2048, 20)
Y = (X @ torch.randn(20, 4)).argmax(1)
model = nn.Sequential(nn.Linear(20, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 4))
X, Y = X[rank::world], Y[rank::world]
model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
torch.manual_seed(100 + rank)


def accumulate():
    idx = torch.randint(len(X), (torch.randint(600, 900, ()).item(),))
    loss = F.cross_entropy(model(X[idx]), Y[idx]) / 3
    loss.backward()
    return loss.item()


for _ in range(100):
    optimizer.zero_grad()
    with model.no_sync():
        total = accumulate() + accumulate()
    total += accumulate()
    optimizer.step()
print(f"final loss {total:.3f}")
dist.destroy_process_group()
