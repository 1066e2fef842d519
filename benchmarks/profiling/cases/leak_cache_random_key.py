"""The cache of rendered NumPy images is keyed by a random gain too, so it never hits and never stops growing.

kind: leak
"""

import random
import time

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

torch.set_num_threads(1)
torch.manual_seed(3)
Y = torch.randint(4, (2048,))
X = 0.6 * torch.randn(4, 20)[Y] + 0.8 * torch.randn(2048, 20)


class Renders(Dataset):
    def __init__(self):
        self.known = {}

    def __len__(self):
        return len(X)

    def render(self, i, gain):
        if (i, gain) not in self.known:
            self.known[i, gain] = np.tile(X[i].numpy() * gain, (400, 1))  # blame
        return self.known[i, gain]

    def __getitem__(self, i):
        image = self.render(i, random.uniform(0.9, 1.1))  # blame
        return torch.from_numpy(image[0]), Y[i]


random.seed(0)
model = nn.Sequential(nn.Linear(20, 64), nn.Tanh(), nn.Linear(64, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
loader = DataLoader(Renders(), batch_size=32, shuffle=True)
for epoch in range(6):
    for x, y in loader:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        time.sleep(0.005)
    print(epoch, loss.item())
