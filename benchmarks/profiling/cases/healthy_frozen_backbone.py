"""A frozen backbone runs without gradients and takes most of each step, while only a small head is trained.

kind: healthy
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.set_num_threads(1)
torch.manual_seed(4)
X = torch.randn(2048, 20)
Y = (X @ torch.randn(20, 4)).argmax(1)
backbone = nn.Sequential(nn.Linear(20, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.LayerNorm(1024))
backbone.requires_grad_(False).eval()
model = nn.Linear(1024, 4)
optimizer = torch.optim.Adam(model.parameters(), lr=5e-4)
loader = DataLoader(TensorDataset(X, Y), batch_size=128, shuffle=True)
for epoch in range(25):
    for inputs, y in loader:
        with torch.no_grad():
            x = backbone(inputs)
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
    print(epoch, loss.item())
