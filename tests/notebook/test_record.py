"""`record()` outside a notebook: to S3, and in a process that is being recorded already."""

import gc

import torch

from tensortap.injector.recording.recorder import Recorder
from tensortap.sdk import record
from tensortap.trials import create_trial
from tests.pytorch.running import Runner

INJECTED = """
from tensortap.sdk import record

def train(steps):
    import torch
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        model(torch.ones(4)).backward()
        optimizer.step()

with record("elsewhere"):
    train(2)
train(3)
with record() as run:
    train(5)
train(7)
print(run.trial.attempt)
"""


def train(steps):
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        model(torch.ones(4)).backward()
        optimizer.step()


def recorders():
    gc.collect()
    return sum(type(one) is Recorder for one in gc.get_objects())


def test_injection_waits_and_goes_on(tmp_path):
    (script := tmp_path / "script.py").write_text(INJECTED)
    run = Runner(tmp_path)(script, config={})
    assert (run.said, run.stdout) == ([], "1\n")
    assert create_trial(run.folder / "elsewhere").step_count() == 2
    assert [create_trial(run.trial.path, attempt=n).step_count() for n in range(run.trial.attempts)] == [3, 5, 7]


def test_an_attempt_for_each_fresh_model_and_nothing_kept_in_memory(tmp_path):
    before = recorders()
    with record(tmp_path) as run:
        train(2)
        train(3)
    assert [trial.step_count() for trial in run.trials] == [2, 3]
    assert run.trial.attempt == 1
    assert recorders() <= before


def test_to_s3(s3_bucket):
    with record(f"{s3_bucket}/notebook") as run:
        train(3)
    assert (run.trial.status, run.trial.step_count()) == ("completed", 3)
