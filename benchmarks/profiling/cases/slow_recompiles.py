"""The compiled model reads a counter that changes each step, so it is compiled again every time.

kind: slow
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(4)
torch._dynamo.config.recompile_limit = 256


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.out, self.seen = nn.Linear(20, 64), nn.Linear(64, 4), 0

    def forward(self, x):
        temperature = 1 + 1 / (1 + self.seen)  # blame
        return self.out(self.hidden(x).relu()) / temperature


X = torch.randn(2048, 20)
Y = (X @ torch.randn(20, 4)).argmax(1)
net = Net()
model = torch.compile(net, backend="eager")
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
for step in range(45):
    net.seen = step  # blame
    idx = torch.randint(len(X), (64,))
    x, y = X[idx], Y[idx]
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
print(f"final loss {loss.item():.3f}")
