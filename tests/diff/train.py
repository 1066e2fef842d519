"""A small PyTorch run, with a flag for each way in which two runs may part."""

import argparse
import contextlib
import os

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--activation", default="ReLU")
parser.add_argument("--odd-batch", type=int)
parser.add_argument("--unsynced-from", type=int, default=1000)
parser.add_argument("--hf-token")
args = parser.parse_args()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        # Defined, named and called in three different orders.
        self.head, self.stem, self.body = nn.Linear(32, 4), nn.Linear(16, 96), nn.Linear(96, 32)
        self.first, self.second, self.drop = nn.ReLU(), getattr(nn, args.activation)(), nn.Dropout(0.1)

    def forward(self, x):
        return self.head(self.drop(self.second(self.body(self.first(self.stem(x))))))


torch.manual_seed(args.seed)
model, rank = Net(), int(os.environ.get("RANK", 0))
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
optimizer, criterion = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5), nn.CrossEntropyLoss()
for step in range(100):
    data = torch.Generator().manual_seed(step + 1000 * rank + 5000 * (step == args.odd_batch))
    x = torch.randn(24, 16, generator=data)
    optimizer.zero_grad()
    with model.no_sync() if step >= args.unsynced_from else contextlib.nullcontext():
        criterion(model(x), x[:, :4].argmax(1)).backward()
    optimizer.step()
    if step % 40 == 39:
        model.eval()
        with torch.no_grad():
            criterion(getattr(model, "module", model)(x), x[:, :4].argmax(1))
        model.train()
if "RANK" in os.environ:
    torch.distributed.destroy_process_group()
