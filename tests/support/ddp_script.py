"""A script for torchrun. Each worker has data of its own, and reports what it computed."""

import argparse
import json
import os
import signal
import socket
import sys
import time

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=6)
parser.add_argument("--fault", default="")
args, _ = parser.parse_known_args()

stop = []
signal.signal(signal.SIGTERM, lambda *_: stop.append(1))
dist.init_process_group("gloo")
rank, last = dist.get_rank(), dist.get_world_size() - 1
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []


def load_batch(step):
    if step == 3 and rank == last and args.fault == "raise":
        raise ValueError("x")
    if step == 3 and rank == last and args.fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    return torch.randn(8, 4, generator=torch.Generator().manual_seed(100 * rank + step))


try:
    for step in range(args.steps):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(load_batch(step)), torch.ones(8, 1))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        time.sleep(0.05 * (step > 6))
        dist.all_reduce(told := torch.tensor(len(stop)))
        if told == last + 1:  # so every worker must get SIGTERM for the job to end well
            break
finally:
    # The others lose this worker, and fail, before it has printed its own traceback.
    del model
    dist.destroy_process_group()
    time.sleep(1 if args.fault == "raise" and rank == last else 0)

report = {"losses": losses, "host": socket.gethostname(), "argv": sys.argv[1:], "stopped": bool(stop)}
os.makedirs(folder := os.environ["SM_MODEL_DIR"] + "/ranks", exist_ok=True)
with open(f"{folder}/{rank}", "w") as file:
    json.dump(report, file)
print(f"rank {rank} is done")
