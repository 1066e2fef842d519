"""A cache of decoded samples grows by 250 MB in the first epoch and then stays the same size.

kind: healthy
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

torch.set_num_threads(1)
torch.manual_seed(2)
Y = torch.randint(4, (2048,))
X = 0.6 * torch.randn(4, 20)[Y] + 0.8 * torch.randn(2048, 20)


class Decoded(Dataset):
    def __init__(self):
        self.cache = {}

    def __len__(self):
        return len(X)

    def __getitem__(self, i):
        if i not in self.cache:
            self.cache[i] = X[i].repeat(1536, 1)
        return self.cache[i][0], Y[i]


model = nn.Sequential(nn.Linear(20, 768), nn.ReLU(), nn.Linear(768, 768), nn.ReLU(), nn.Linear(768, 4))
optimizer = torch.optim.Adam(model.parameters(), lr=3e-4)
loader = DataLoader(Decoded(), batch_size=32, shuffle=True)
for epoch in range(6):
    for x, y in loader:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
    print(epoch, loss.item())
