"""A thousand steps of 13 tensors under an explicit hook, which is ours or smdebug's: `small_job.py FOLDER`."""

import sys

import torch
from torch import nn

from smdebug.pytorch import Hook, SaveConfig

model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 2))
criterion, optimizer = nn.CrossEntropyLoss(), torch.optim.SGD(model.parameters(), 0.01)
collections = ["weights", "biases", "gradients", "losses"]
hook = Hook(sys.argv[1], save_config=SaveConfig(save_interval=1), include_collections=collections)
hook.register_module(model)
hook.register_loss(criterion)
for _ in range(1000):
    optimizer.zero_grad()
    criterion(model(torch.randn(4, 8)), torch.randint(2, (4,))).backward()
    optimizer.step()
hook.close()
