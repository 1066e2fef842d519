"""A training script that knows nothing of tensortap."""

import argparse
import os
import signal
import sys
import time

import torch


def train(steps=6, mishap="none"):
    """Yields each step's gradient of the first layer."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for step in range(steps):
        x = torch.randn(16, 4)
        if step >= 3 and mishap == "nan":
            x[0, 0] = float("nan")
            time.sleep(0.1)
        elif step == 3 and mishap == "raise":
            raise ValueError("a bad batch")
        elif step == 3 and mishap == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x), x.sum(1, keepdim=True)).backward()
        yield model[0].weight.grad.numpy().copy()
        optimizer.step()


def leave(number, frame):
    print("The script heard SIGTERM.", flush=True)
    sys.exit(3)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--mishap", default="none")
    signal.signal(signal.SIGTERM, leave)
    list(train(**vars(parser.parse_args())))
