"""Other data, other models and an epoch loop, for the runs that were written after the rules."""

import torch
from sklearn.datasets import load_breast_cancer, load_diabetes, load_wine
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

_TABLES = {"wine": load_wine(), "cancer": load_breast_cancer(), "diabetes": load_diabetes(scaled=False)}


def table(name, standardise=True):
    x, y = torch.tensor(_TABLES[name].data, dtype=torch.float32), torch.tensor(_TABLES[name].target)
    order = torch.randperm(len(x))
    return ((x - x.mean(0)) / x.std(0) if standardise else x)[order], y[order]


def blobs(rows=2048, features=20, classes=4, spread=1.0):
    centres, y = torch.randn(classes, features), torch.randint(classes, (rows,))
    return (centres[y] + spread * torch.randn(rows, features)) / (1 + spread**2) ** 0.5, y


def teacher_labels(rows=4096, features=32, classes=5):
    x = torch.randn(rows, features)
    return x, (x @ torch.randn(features, classes)).argmax(1)


def pictures(rows=1024):
    """Three channels of 10 by 10, in [0, 1], with a faint pattern for each of 6 classes."""
    patterns, y = torch.rand(6, 3, 10, 10), torch.randint(6, (rows,))
    return 0.4 * patterns[y] + 0.6 * torch.rand(rows, 3, 10, 10), y


def waves(rows=1024, length=16):
    """The next value of a noisy sine wave."""
    phases = 6.3 * torch.rand(rows, 1) + (0.2 + 0.3 * torch.rand(rows, 1)) * torch.arange(length + 1)
    values = phases.sin() + 0.05 * torch.randn(rows, length + 1)
    return values[:, :-1, None], values[:, -1]


def sentences(rows=1024):
    """Padded tokens, labelled by whether low or high tokens prevail."""
    tokens = torch.randint(1, 41, (rows, 10)) * (torch.arange(10) < torch.randint(5, 11, (rows, 1)))
    return tokens, ((tokens > 20).sum(1) * 2 > (tokens > 0).sum(1)).long()


class Classifier(nn.Module):
    def __init__(self, inputs=20, classes=4, width=128, depth=2, activation=nn.ReLU, dropout=0.0, norm=None):
        super().__init__()
        layers = []
        for number in range(depth):
            layers += [nn.Linear(width if number else inputs, width), *([norm(width)] if norm else []), activation()]
            layers += [nn.Dropout(dropout)] if dropout else []
        self.features, self.classifier = nn.Sequential(*layers), nn.Linear(width, classes)

    def forward(self, x):
        return self.classifier(self.features(x))


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU())
        self.block = nn.Sequential(nn.Conv2d(8, 8, 3, 1, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 1))
        self.fc = nn.Linear(200, 6)

    def forward(self, x):
        x = self.stem(x)
        return self.fc(torch.relu(x + self.block(x)).flatten(1))


def lenet():
    return nn.Sequential(
        *(nn.Conv2d(3, 6, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(96, 48), nn.ReLU(), nn.Linear(48, 6)),
    )


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(41, 16, padding_idx=0)
        self.layer, self.out = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), nn.Linear(16, 2)

    def forward(self, tokens):
        return self.out(self.layer(self.embedding(tokens), src_key_padding_mask=tokens == 0).mean(1))


class Forecaster(nn.Module):
    def __init__(self, kind=nn.GRU, **options):
        super().__init__()
        self.rnn, self.readout = kind(1, 24, batch_first=True, **options), nn.Linear(24, 1)

    def forward(self, x):
        return self.readout(self.rnn(x)[0][:, -1]).squeeze(-1)


def epochs(data, size=64, steps=300):
    """Gives the step, whether it begins an epoch, and a batch."""
    loader, step = DataLoader(TensorDataset(*data), size, shuffle=True), 0
    while True:
        for number, (x, y) in enumerate(loader):
            if step == steps:
                return
            yield step, number == 0, x, y
            step += 1


def train(model, optimizer, data, criterion=None, size=64, steps=300, scheduler=None, validation=None, change=None):
    """`change(step, x, y)` may give another batch."""
    criterion = criterion or nn.CrossEntropyLoss()
    for step, new_epoch, x, y in epochs(data, size, steps):
        if new_epoch and validation and step:
            model.eval()
            with torch.inference_mode():
                criterion(model(validation[0]), validation[1]).item()
            model.train()
        x, y = (change and change(step, x, y)) or (x, y)
        loss = criterion(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()


def cut(data, rows):
    return [part[:rows] for part in data], [part[rows:] for part in data]
