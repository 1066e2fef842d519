"""A model that learns well, and spends nearly all of its time waiting for data."""

import time

import torch
from torch import nn

torch.manual_seed(0)
FEATURES = torch.randn(960, 16)


def read_sample(index):
    """Stands in for a read from a slow network drive."""
    time.sleep(0.003)
    return FEATURES[index]


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return len(FEATURES)

    def __getitem__(self, index):
        features = read_sample(index)
        return features, features[:4].argmax()


model = nn.Linear(16, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
for features, labels in torch.utils.data.DataLoader(Samples(), batch_size=32, shuffle=True):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(features), labels).backward()
    optimizer.step()
