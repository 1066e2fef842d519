"""The dataset checks 1,500 files on a network share one by one, so the first step comes after 15 seconds.

kind: slow
"""

import time

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

torch.set_num_threads(1)
torch.manual_seed(0)
Y = torch.randint(4, (2048,))
X = 0.6 * torch.randn(4, 20)[Y] + 0.8 * torch.randn(2048, 20)


def file_size(name):
    time.sleep(0.01)  # blame
    return 80 + len(name)


class Folder(Dataset):
    def __init__(self):
        self.rows = [i for i in range(1500) if file_size(f"{i}.bin") > 0]  # blame

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, i):
        return X[self.rows[i]], Y[self.rows[i]]


model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 4))
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
loader = DataLoader(Folder(), batch_size=50, shuffle=True)
for epoch in range(5):
    for x, y in loader:
        loss = F.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(epoch, loss.item())
