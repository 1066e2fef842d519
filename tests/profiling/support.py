"""Scripts with a marked line, and what the diagnosis says of their time and memory."""

import textwrap
from contextlib import suppress
from pathlib import Path

from tensortap.core.errors import TensortapError
from tensortap.trials import diagnose
from tensortap.trials.rules.builtin import BUILT_IN_RULES, base
from tests.support import wait_for

OURS = {rule.name for rule in BUILT_IN_RULES if rule.family == base.SPEED}
#: `train` takes what runs before each step, and the batches.
LOOP = """
import itertools, os, sys, time
import torch
from torch import nn
from torch.utils.data import DataLoader
torch.manual_seed(0)
torch.set_num_threads(1)
X = torch.randn(4096, 16)
Y = X[:, :4].argmax(1)
model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))
def train(steps, before=lambda step: None, batches=None, net=model):
    optimizer = torch.optim.SGD(net.parameters(), 0.3)
    batches = batches or itertools.cycle(zip(X.split(32), Y.split(32)))
    for step, (x, y) in zip(range(steps), batches):
        before(step)
        loss = nn.functional.cross_entropy(net(x), y)
        optimizer.zero_grad()
        loss.backward()  # backward
        optimizer.step()
"""


def write(folder, code, head=LOOP):
    path = Path(folder, "job.py")
    path.write_text(head + textwrap.dedent(code))
    return path


def marked(script, mark="here"):
    """The `file:line` of the comment."""
    lines = Path(script).read_text().splitlines()
    (number,) = (number for number, line in enumerate(lines, 1) if line.endswith(f"# {mark}"))
    return f"{Path(script).name}:{number}"


def problems(trial):
    return {one.rule: one for one in diagnose(trial).findings if one.is_problem and one.rule in OURS}


def eventually(find):
    """Waits for something in a trial or a file that may not be there yet."""

    def found():
        with suppress(TensortapError, FileNotFoundError):
            return find()
        return None

    return wait_for(found, "the job to get there", 120)
