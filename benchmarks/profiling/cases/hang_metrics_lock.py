"""A method that holds a plain lock calls another that takes the same lock once the buffer is full.

kind: hang
"""

import threading

import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)


class Meter:
    def __init__(self):
        self.lock, self.values = threading.Lock(), []

    def add(self, value):
        with self.lock:
            self.values.append(value)
            if len(self.values) == 150:
                self.flush()  # blame

    def flush(self):
        with self.lock:  # blame
            print(sum(self.values) / len(self.values))
            self.values.clear()


X = torch.randn(2048, 20)
Y = (X @ torch.randn(20, 4)).argmax(1)
model = nn.Sequential(nn.Linear(20, 64), nn.Tanh(), nn.Linear(64, 4))
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
meter = Meter()
for step in range(400):
    idx = torch.randint(len(X), (64,))
    x, y = X[idx], Y[idx]
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    meter.add(loss.item())
    if step % 20 == 0:
        print(step, loss.item())
