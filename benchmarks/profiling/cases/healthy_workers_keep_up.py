"""Reading a batch waits on storage, but two workers hide the wait behind the model's computation.

kind: healthy
"""

import time

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

torch.set_num_threads(1)
torch.manual_seed(4)
Y = torch.randint(4, (2048,))
X = 0.6 * torch.randn(4, 20)[Y] + 0.8 * torch.randn(2048, 20)


class Shards(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, i):
        time.sleep(0.01)
        return X[i::8], Y[i::8]


model = nn.Sequential(nn.Linear(20, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 4))
optimizer = torch.optim.Adam(model.parameters(), lr=3e-4)
order = [i for _ in range(12) for i in torch.randperm(8).tolist()]
for x, y in DataLoader(Shards(), batch_size=None, sampler=order, num_workers=2):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
print(f"final loss {loss.item():.3f}")
