"""Trains a small classifier on the channel "train". It knows nothing of tensortap."""

import argparse
import os

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=8)
parser.add_argument("--lr", type=float, default=0.01)
options = parser.parse_args()

torch.manual_seed(0)
table = torch.from_numpy(np.loadtxt(f"{os.environ['SM_CHANNEL_TRAIN']}/points.csv", np.float32, delimiter=","))
loader = DataLoader(TensorDataset(table[:, :2], table[:, 2].long()), batch_size=32, shuffle=True)
model = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2))
criterion = nn.CrossEntropyLoss()
optimizer = torch.optim.Adam(model.parameters(), options.lr)

for epoch in range(options.epochs):
    correct = 0
    for points, labels in loader:
        optimizer.zero_grad()
        logits = model(points)
        criterion(logits, labels).backward()
        optimizer.step()
        correct += (logits.argmax(1) == labels).sum().item()
    print(f"epoch {epoch}: accuracy {correct / len(table):.3f}")
torch.save(model.state_dict(), f"{os.environ['SM_MODEL_DIR']}/model.pt")
