"""A regular expression backtracks without end on one caption, inside a C call that holds the GIL.

kind: hang
"""

import re

import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
Y = torch.randint(4, (2048,))
X = 0.6 * torch.randn(4, 20)[Y] + 0.8 * torch.randn(2048, 20)
WORDS = re.compile(r"^(\w+\s?)+$")
captions = ["a photo of a dog"] * len(X)
captions[1800] = "an extraordinarily photogenic golden retriever photographed somewhere in the mountains!"


def keep(caption):
    return WORDS.match(caption) is not None  # blame


model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 4))
optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
for start in range(0, len(X), 16):
    rows = [i for i in range(start, start + 16) if keep(captions[i])]
    x, y = X[rows], Y[rows]
    loss = F.cross_entropy(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(start, loss.item())
