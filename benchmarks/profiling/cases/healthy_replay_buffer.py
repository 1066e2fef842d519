"""A replay buffer of frames grows to 200 MB in the first third of the run and then drops its oldest entries.

kind: healthy
"""

import random
from collections import deque

import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(1)
Y = torch.randint(4, (2048,))
X = 0.6 * torch.randn(4, 20)[Y] + 0.8 * torch.randn(2048, 20)
model = nn.Sequential(nn.Linear(20, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 4))
optimizer = torch.optim.Adam(model.parameters(), lr=3e-4)
replay = deque(maxlen=200)
random.seed(0)
for _ in range(600):
    idx = torch.randint(len(X), (64,))
    replay.append((X[idx].repeat(200, 1, 1), Y[idx]))
    frames, y = random.choice(replay)
    x = frames[-1]
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
print(f"final loss {loss.item():.3f}")
