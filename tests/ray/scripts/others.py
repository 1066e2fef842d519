"""Trains in an actor, a task and a Tune trial, each for a moment. It knows nothing of tensortap."""

import os

import ray
from ray import tune


def train(steps):
    import torch

    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(torch.randn(4, 3)), torch.ones(4, 1)).backward()
        optimizer.step()


@ray.remote
class Actor:
    def train(self, steps):
        train(steps)


ray.init()
storage = tune.RunConfig(storage_path=os.path.abspath("results"), verbose=0)
tune.Tuner(lambda config: train(11), run_config=storage).fit()
actor = Actor.remote()
ray.get([actor.train.remote(12), ray.remote(train).remote(13)])
ray.kill(actor)
