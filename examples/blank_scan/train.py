"""Trains a classifier on digits, and its loss turns to NaN. docs/nan.md finds out why."""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn


class Standardize(nn.Module):
    def __init__(self, least_spread):
        super().__init__()
        self.least_spread = least_spread

    def forward(self, images):
        spread = images.std(1, keepdim=True).clamp_min(self.least_spread)
        return (images - images.mean(1, keepdim=True)) / spread


class Net(nn.Module):
    def __init__(self, least_spread):
        super().__init__()
        self.standardize = Standardize(least_spread)
        self.fc1, self.relu, self.fc2 = nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)

    def forward(self, images):
        return self.fc2(self.relu(self.fc1(self.standardize(images))))


def load():
    digits = load_digits()
    images = torch.tensor(digits.data / 16, dtype=torch.float32)
    images[1283] = 0  # as if the scanner had missed a page
    return images, torch.tensor(digits.target)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--least-spread", type=float, default=0.0)
    args = parser.parse_args()

    torch.manual_seed(0)
    images, labels = load()
    model, criterion = Net(args.least_spread), nn.CrossEntropyLoss()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    for epoch in range(2):
        for x, y in zip(images.split(20), labels.split(20), strict=True):
            optimizer.zero_grad()
            loss = criterion(model(x), y)
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.2f}")


if __name__ == "__main__":
    main()
