"""The model is so small that an ordinary in-memory loader takes much of each step, which is harmless.

kind: healthy
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.set_num_threads(1)
torch.manual_seed(1)
X = torch.randn(2048, 20)
Y = (X @ torch.randn(20, 4)).argmax(1)
model = nn.Linear(20, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
loader = DataLoader(TensorDataset(X, Y), batch_size=64, shuffle=True)
for epoch in range(100):
    for x, y in loader:
        loss = F.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    if epoch % 20 == 0:
        print(epoch, loss.item())
