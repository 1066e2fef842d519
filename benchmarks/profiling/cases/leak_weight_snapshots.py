"""The weight averager keeps a full copy of the model from every step although it only uses the last five.

kind: leak
"""

import copy
import time

import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(4)


class Averager:
    def __init__(self):
        self.states = []

    def update(self, model):
        self.states.append(copy.deepcopy(model.state_dict()))  # blame

    def result(self):
        return {key: torch.stack([s[key] for s in self.states[-5:]]).mean(0) for key in self.states[0]}


def main():
    Y = torch.randint(4, (2048,))
    X = 0.6 * torch.randn(4, 20)[Y] + 0.8 * torch.randn(2048, 20)
    model = nn.Sequential(nn.Linear(20, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    averager = Averager()
    for _ in range(260):
        idx = torch.randint(len(X), (64,))
        x, y = X[idx], Y[idx]
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        averager.update(model)  # blame
        time.sleep(0.004)
    model.load_state_dict(averager.result())
    print(f"final loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
