"""What the scripts train, and the same training in one plain process. It needs neither Ray nor tensortap."""

import json
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

BATCH, TRAINING, VALIDATION = 8, 32, 13


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.fc1, self.fc2 = nn.Linear(5, 6), nn.Linear(6, 3)

    def forward(self, x):
        return self.fc2(self.fc1(x).tanh())


def data(count):
    features = torch.randn(count, 5, generator=torch.Generator().manual_seed(count))
    return TensorDataset(features, features[:, :3].argmax(1))


def loaders(workers):
    return DataLoader(data(TRAINING), BATCH // workers), DataLoader(data(VALIDATION), 4)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)


def halving(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()]).tolist()


def single_process(epochs):
    """For each epoch: the metrics, the final weights, and each step's gradient of fc1.weight."""
    model = Net()
    optimizer = sgd(model)
    scheduler, found = halving(optimizer), []
    for _ in range(epochs):
        losses, gradients = [], []
        for x, y in loaders(1)[0]:
            optimizer.zero_grad()
            (loss := nn.functional.cross_entropy(model(x), y)).backward()
            losses.append(loss.item())
            gradients.append(model.fc1.weight.grad.tolist())
            optimizer.step()
        scheduler.step()
        x, y = data(VALIDATION).tensors
        with torch.no_grad():
            scores = model(x)
        metrics = {
            "train_loss": sum(losses) / len(losses),
            "val_loss": nn.functional.cross_entropy(scores, y).item(),
            "val_accuracy": (scores.argmax(1) == y).float().mean().item(),
        }
        found.append({**metrics, "weights": weights(model), "gradients": gradients})
    return found


def refusal(work, *args, **kwargs):
    """The names of the classes of the error that `work` raises, and its message."""
    try:
        work(*args, **kwargs)
    except Exception as error:
        return {"types": [cls.__name__ for cls in type(error).__mro__], "message": str(error)}
    return {"types": [], "message": ""}


def report(seen):
    Path("seen.json").write_text(json.dumps(seen, default=str))
