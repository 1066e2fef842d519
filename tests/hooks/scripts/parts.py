"""What the scripts in the PyTorch hook's tests begin with. They use these imports too."""

# ruff: noqa: F401
import copy
import json
import os

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import smdebug.pytorch as smd
from smdebug import ReductionConfig, SaveConfig, modes
from smdebug.trials import create_trial

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.relu0 = nn.Conv2d(1, 2, 3), nn.ReLU(inplace=True)
        self.head = nn.Sequential(nn.Flatten(), nn.Sequential(nn.Dropout(0.2), nn.Linear(8, 3)))

    def forward(self, x):
        return self.head(self.relu0(self.conv1(x)))


def every_step(out_dir="own", **arguments):
    return smd.Hook(out_dir, save_config=SaveConfig(save_interval=1), **{"save_all": True, **arguments})


def train(model, steps, hook=None, during=lambda step: None, after=lambda step: None):
    """Returns each step's loss."""
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
    for step in range(steps):
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(torch.randn(5, 1, 4, 4)), torch.randint(3, (5,)))
        if hook:
            hook.record_tensor_value("cross_entropy_loss", loss)
        loss.backward()
        during(step)
        optimizer.step()
        after(step)
        losses.append(loss.item())
    return losses


def same(found, expected):
    np.testing.assert_allclose(found, expected.detach().float() if torch.is_tensor(expected) else expected, 1e-5, 1e-7)
