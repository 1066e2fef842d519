"""A policy-gradient loop spends most of its time collecting episodes, as such loops do.

kind: healthy
"""

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)


class Signposts:
    def reset(self):
        self.state = torch.randn(4)
        return self.state

    def step(self, action):
        reward = float(action == int(self.state[0] > 0))
        return self.reset(), reward


env = Signposts()
model = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 2))
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
for _ in range(150):
    state, log_probs, rewards = env.reset(), [], []
    for _ in range(48):
        policy = torch.distributions.Categorical(logits=model(state))
        action = policy.sample()
        state, reward = env.step(action.item())
        log_probs.append(policy.log_prob(action))
        rewards.append(reward)
    returns = torch.tensor(rewards)
    loss = -(torch.stack(log_probs) * (returns - returns.mean())).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print("mean reward", returns.mean().item())
