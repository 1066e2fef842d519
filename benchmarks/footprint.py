"""What tensortap adds to the start-up of a Python process, and to the memory of a long run."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from overhead import RECORDS

STEPS = 100_000
TRAIN = f"""
import psutil, torch
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2))
optimizer, criterion = torch.optim.SGD(model.parameters(), 0.01), torch.nn.CrossEntropyLoss()
for step in range(1, {STEPS} + 1):
    optimizer.zero_grad()
    criterion(model(torch.randn(4, 8)), torch.randint(2, (4,))).backward()
    optimizer.step()
    if step % {STEPS // 5} == 0:
        print(psutil.Process().memory_info().rss / 1e6)
"""
READ_PTH = f"""
import site, time
began = time.perf_counter()
site.addpackage({sysconfig.get_path("purelib")!r}, "tensortap.pth", set())
print(1000 * (time.perf_counter() - began))
"""


def numbers(*arguments: str, **env: str) -> list[float]:
    options = {"env": {**os.environ, "OMP_NUM_THREADS": "1", **env}, "stderr": subprocess.DEVNULL}
    return [float(word) for word in subprocess.check_output([sys.executable, *arguments], **options).split()]


def main() -> None:
    start_up = statistics.median(numbers("-S", "-c", READ_PTH)[0] for _ in range(21))
    print(f"start-up without a config: {start_up:.2f} ms")
    plain = numbers("-c", TRAIN)
    for record in ("health", "statistics"):
        with tempfile.TemporaryDirectory() as folder:
            config = Path(folder, "config.json")
            config.write_text(json.dumps({"LocalPath": f"{folder}/trial", **RECORDS[record][0]}))
            added = [
                ours - base
                for ours, base in zip(numbers("-c", TRAIN, TENSORTAP_CONFIG=str(config)), plain, strict=True)
            ]
        print(f"MB added by {record}, at each fifth of {STEPS} steps:", *(f"{mb:.0f}" for mb in added))


if __name__ == "__main__":
    main()
