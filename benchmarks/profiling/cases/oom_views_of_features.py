"""Each step keeps one row of a large feature map, a view that holds the whole map, until an allocation fails.

kind: oom
"""

import resource
import time

import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(2)
Y = torch.randint(4, (2048,))
X = 0.6 * torch.randn(4, 20)[Y] + 0.8 * torch.randn(2048, 20)
encoder = nn.Sequential(nn.Linear(20, 2048), nn.ReLU())
head = nn.Linear(2048, 4)
optimizer = torch.optim.Adam([*encoder.parameters(), *head.parameters()], lr=5e-4)
with open("/proc/self/statm") as f:
    limit = int(f.read().split()[0]) * resource.getpagesize() + 500 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
examples = []
for step in range(1000):
    idx = torch.randint(len(X), (256,))
    features = encoder(X[idx])
    loss = F.cross_entropy(head(features), Y[idx])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    examples.append(features.detach()[0])  # blame
    time.sleep(0.005)
    if step % 50 == 0:
        print(step, loss.item())
