"""An ordinary Ray Train script: it knows nothing of tensortap. Its first try fails in one worker."""

import os
from pathlib import Path

import parts
import ray.train
import ray.train.torch
import torch
from ray.train import FailureConfig, RunConfig, ScalingConfig


def train(config):
    model = ray.train.torch.prepare_model(parts.Net())
    optimizer = parts.sgd(model)
    scheduler, loader = parts.halving(optimizer), ray.train.torch.prepare_data_loader(parts.loaders(2)[0])
    for epoch in range(2):
        if epoch and ray.train.get_context().get_world_rank() == 1 and not Path(config["failed"]).exists():
            Path(config["failed"]).touch()
            raise ValueError("the first try")
        for x, y in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
        scheduler.step()
    return parts.weights(model)


ray.init(num_cpus=2, include_dashboard=False)
result = ray.train.torch.TorchTrainer(
    train,
    train_loop_config={"failed": os.path.abspath("failed")},
    scaling_config=ScalingConfig(num_workers=2),
    run_config=RunConfig(storage_path=os.path.abspath("results"), failure_config=FailureConfig(max_failures=1)),
).fit()
parts.report({"weights": result.return_value})
