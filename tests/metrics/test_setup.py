"""The commit, the seeds and the counts of parameters, and metrics that are on a device."""

import os
import subprocess
from pathlib import Path

from tensortap.core.git import git_state
from tensortap.trials import diff
from tensortap.trials.logged import logged_metrics
from tests.pytorch.running import Runner

SCRIPT = """
import pickle, random, sys
import numpy as np
random.seed(int(sys.argv[1]))
np.random.seed(7)
assert pickle.loads(pickle.dumps(np.random.seed)) is np.random.seed
import torch
model = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Linear(5, 1))
with torch.no_grad():
    model(torch.ones(3))
model[0].requires_grad_(False)
optimizer = torch.optim.SGD(model[1].parameters(), lr=0.1)
model(torch.ones(3)).backward()
optimizer.step()
"""
ON_DEVICE = """
import fake_device
from tensortap.injector.session import running
from tensortap.injector.trackers.base import Tap

tap = Tap(running(), "test")
model = torch.nn.Linear(3, 1).to(fake_device.DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
x = torch.ones(3).to(fake_device.DEVICE)
total = torch.zeros(()).to(fake_device.DEVICE)
for step in range(6):
    model(x).backward()
    optimizer.step()
    total += 1
    if LOGS:
        tap.log({"total": total})
running().finish(False, ("completed", ""))
print(fake_device.counts["sync"])
"""


def git(folder, *arguments):
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", *arguments]
    variables = {**os.environ, "GIT_CONFIG_GLOBAL": os.devnull}
    return subprocess.run(command, cwd=folder, env=variables, check=True, capture_output=True, text=True).stdout.strip()


def test_what_tells_two_runs_apart(tmp_path):
    source = Path(tmp_path, "source")
    source.mkdir()
    (script := source / "train.py").write_text(SCRIPT)
    git(source, "init")
    assert git_state(str(source)) == git_state(str(tmp_path)) == {}
    git(source, "add", "train.py")
    git(source, "commit", "-m", "First")
    (source / "untracked.txt").write_text("")
    first = Runner(tmp_path)(script, 1, config={}).trial
    script.write_text(SCRIPT + "# changed\n")
    second = Runner(tmp_path)(script, 2, config={}).trial

    assert first.metadata["git"] == {"commit": git(source, "rev-parse", "HEAD"), "dirty": False}
    assert first.metadata["seeds"] == {"python": 1, "numpy": 7}
    assert first.metadata["parameters"] == {"trainable": 6, "frozen": 20}
    changes = {(one.section, one.name): (one.a, one.b) for one in diff(first, second).settings}
    assert changes.items() >= {("git", "dirty"): (False, True), ("seed", "python"): (1, 2)}.items()


def test_a_value_on_a_device_is_copied_without_waiting(tmp_path):
    with_logs, without = (Runner(tmp_path).source(f"LOGS = {logs}\n{ON_DEVICE}", config={}) for logs in (True, False))
    assert logged_metrics(with_logs.trial)["total"].values.tolist() == [1, 2, 3, 4, 5, 6]
    assert with_logs.stdout == without.stdout
