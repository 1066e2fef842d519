"""Every sample is fetched from remote storage one by one in the main process, so the model mostly waits.

kind: slow
"""

import time

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

torch.set_num_threads(1)
torch.manual_seed(4)
Y = torch.randint(4, (2048,))
X = 0.6 * torch.randn(4, 20)[Y] + 0.8 * torch.randn(2048, 20)


def read_object(key):
    time.sleep(0.002)  # blame
    return X[key].numpy().tobytes()


class Bucket(Dataset):
    def __len__(self):
        return len(X)

    def __getitem__(self, i):
        raw = read_object(i)  # blame
        return torch.frombuffer(bytearray(raw), dtype=torch.float32), Y[i]


model = nn.Sequential(nn.Linear(20, 64), nn.Tanh(), nn.Linear(64, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
for x, y in DataLoader(Bucket(), batch_size=32, shuffle=True):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
print(f"final loss {loss.item():.3f}")
