"""Only rank 0 enters the all_reduce of the validation metric, while the other ranks go on to a barrier.

kind: hang
ranks: 3
rank: 0
"""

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
optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)


@torch.no_grad()
def validate(net):
    accuracy = (net(X).argmax(1) == Y).float().mean()
    dist.all_reduce(accuracy)  # blame
    return accuracy.item() / world


for epoch in range(1, 7):
    for _ in range(20):
        idx = torch.randint(len(X), (64,))
        x, y = X[idx], Y[idx]
        loss = F.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(epoch, loss.item())
    if rank == 0 and epoch % 3 == 0:
        print("accuracy", validate(model.module))  # blame
    dist.barrier()
dist.destroy_process_group()
