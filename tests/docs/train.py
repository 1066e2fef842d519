"""The reader's own train.py, which the pages take for granted. It also gives them a model and a loader."""

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.relu0, self.fc2 = nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3)

    def forward(self, x):
        return self.fc2(self.relu0(self.fc1(x)))


torch.manual_seed(0)
inputs = torch.randn(1920, 8)
training = held_out = torch.utils.data.TensorDataset(inputs, inputs[:, :3].argmax(1))
model, criterion, loader = Net(), nn.CrossEntropyLoss(), torch.utils.data.DataLoader(training, 32)
optimizer = torch.optim.SGD(model.parameters(), lr=0.2)


def step(x, y):
    optimizer.zero_grad()
    criterion(model(x), y).backward()
    optimizer.step()


if __name__ == "__main__":
    for batch in loader:
        step(*batch)
