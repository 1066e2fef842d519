"""The curriculum asks for more distinct classes than there are, so the sampling loop never ends.

kind: hang
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(4)
Y = torch.randint(4, (2048,))
X = 0.6 * torch.randn(4, 20)[Y] + 0.8 * torch.randn(2048, 20)


def draw(min_classes):
    while True:  # blame
        idx = torch.randint(len(X), (64,))  # blame
        if len(set(Y[idx].tolist())) >= min_classes:  # blame
            return X[idx], Y[idx]


def main():
    model = nn.Sequential(nn.Linear(20, 64), nn.Tanh(), nn.Linear(64, 4))
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    for stage in range(1, 7):
        for _ in range(50):
            x, y = draw(min_classes=stage + 1)
            loss = F.cross_entropy(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(stage, loss.item())


if __name__ == "__main__":
    main()
