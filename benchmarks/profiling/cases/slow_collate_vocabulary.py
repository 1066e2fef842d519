"""The collate function looks every token up by a linear search in a list of 30,000 words.

kind: slow
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

torch.set_num_threads(1)
torch.manual_seed(0)
vocabulary = [f"w{i}" for i in range(30000)]
labels = torch.randint(4, (768,)).tolist()
corpus = [([f"w{29000 + 10 * c + j}" for j in torch.randint(14, (6,)).tolist()], c) for c in labels]


def collate(samples):
    tokens = [[vocabulary.index(word) % 100 for word in words] for words, _ in samples]  # blame
    return torch.tensor(tokens), torch.tensor([label for _, label in samples])


model = nn.Sequential(nn.EmbeddingBag(100, 32), nn.Linear(32, 4))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
loader = DataLoader(corpus, batch_size=16, shuffle=True, collate_fn=collate)
for epoch in range(2):
    for x, y in loader:
        loss = F.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(epoch, loss.item())
