"""The producer thread ends after one pass without sending the end marker, so the consumer waits for ever.

kind: hang
"""

import queue
import threading

import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
Y = torch.randint(4, (2048,))
X = 0.6 * torch.randn(4, 20)[Y] + 0.8 * torch.randn(2048, 20)
batches = queue.Queue(maxsize=4)


def produce():
    for idx in torch.randperm(len(X)).split(16):
        batches.put((X[idx], Y[idx]))  # blame


def stream():
    while (batch := batches.get()) is not None:  # blame
        yield batch


model = nn.Sequential(nn.Linear(20, 64), nn.GELU(), nn.Linear(64, 4))
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
for epoch in range(3):
    threading.Thread(target=produce, daemon=True).start()
    for step, (x, y) in enumerate(stream()):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        if step % 20 == 0:
            print(epoch, step, loss.item())
