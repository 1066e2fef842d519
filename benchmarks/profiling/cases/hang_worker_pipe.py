"""A loader worker reads from a pipe that an empty record left with nothing in it, and blocks for ever.

kind: hang
"""

import os

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

torch.set_num_threads(1)
torch.manual_seed(1)
Y = torch.randint(4, (2048,))
X = 0.6 * torch.randn(4, 20)[Y] + 0.8 * torch.randn(2048, 20)


class Records(Dataset):
    def __init__(self):
        self.blobs = [row.numpy().tobytes() for row in X]
        self.blobs[1900] = b""

    def __len__(self):
        return len(self.blobs)

    def __getitem__(self, i):
        reader, writer = os.pipe()
        os.write(writer, self.blobs[i])
        raw = os.read(reader, 80)  # blame
        os.close(reader)
        os.close(writer)
        return torch.frombuffer(bytearray(raw), dtype=torch.float32), Y[i]


model = nn.Sequential(nn.Linear(20, 64), nn.Tanh(), nn.Linear(64, 4))
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
for step, (x, y) in enumerate(DataLoader(Records(), batch_size=32, num_workers=2)):
    loss = F.cross_entropy(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(step, loss.item())
