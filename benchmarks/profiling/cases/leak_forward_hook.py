"""A forward hook left over from debugging keeps a copy of every activation of the first layer.

kind: leak
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.set_num_threads(1)
torch.manual_seed(2)
Y = torch.randint(4, (2048,))
X = 0.6 * torch.randn(4, 20)[Y] + 0.8 * torch.randn(2048, 20)
activations = {}


def watch(name):
    def hook(module, inputs, output):
        activations.setdefault(name, []).append(output.detach().clone())  # blame

    return hook


model = nn.Sequential(nn.Linear(20, 1024), nn.ReLU(), nn.Linear(1024, 4))
model[0].register_forward_hook(watch("first"))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
loader = DataLoader(TensorDataset(X, Y), batch_size=256, shuffle=True)
for epoch in range(45):
    for x, y in loader:
        loss = F.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(epoch, loss.item())
