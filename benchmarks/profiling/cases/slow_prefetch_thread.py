"""The prefetch thread needs 50 ms for each batch, so its queue is always empty.

kind: slow
"""

import queue
import threading
import time

import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(3)
X = torch.randn(2048, 20)
Y = (X @ torch.randn(20, 4)).argmax(1)


class Prefetcher(threading.Thread):
    def __init__(self, count):
        super().__init__(daemon=True)
        self.count, self.ready = count, queue.Queue(8)

    def query(self, idx):
        time.sleep(0.05)  # blame
        return X[idx], Y[idx]

    def run(self):
        for _ in range(self.count):
            self.ready.put(self.query(torch.randint(len(X), (64,))))
        self.ready.put(None)


model = nn.Sequential(nn.Linear(20, 64), nn.GELU(), nn.Linear(64, 4))
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
source = Prefetcher(80)
source.start()
for x, y in iter(source.ready.get, None):
    loss = F.cross_entropy(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"final loss {loss.item():.3f}")
