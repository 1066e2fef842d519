"""`record()` and the extension in a real kernel, in which the model and the optimizer exist beforehand."""

import tempfile
from pathlib import Path

import numpy as np
import pytest

from smdebug import modes
from tensortap.trials import create_trial, diagnose
from tests.notebook.kernel import started_kernel

SETUP = f"""
import sys, torch
from torch import nn
from torch.nn.utils import clip_grad_norm_
sys.path.insert(0, {str(Path(__file__).with_name("scripts"))!r})
import patched
from tensortap.sdk import record
from tensortap.trials import compare, diagnose, diff

def build(rate=0.01, kind=torch.optim.Adam):
    global x, y, model, optimizer, scheduler
    torch.manual_seed(5)
    x = torch.randn(2048, 8)
    y = (x[:, :3] + 0.3 * torch.randn(2048, 3)).argmax(1)
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 3))
    optimizer = kind(model.parameters(), lr=rate)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)

def train(steps, schedule=True, run=None):
    global losses
    losses = []
    for _ in range(steps):
        rows = torch.randint(2048, (64,))
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy((run or model)(x[rows]), y[rows])
        loss.backward()
        clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        if schedule:
            scheduler.step()
        losses.append(loss.item())

def weights():
    return [one.tolist() for one in (*model.parameters(), torch.rand(1))]

other = nn.Linear(2, 2)
unused = torch.optim.SGD(other.parameters(), lr=1)
"""


@pytest.fixture(scope="module")
def folder():
    with tempfile.TemporaryDirectory(dir="/tmp") as name:  # short, as it will hold sockets
        yield Path(name)


@pytest.fixture(scope="module")
def kernel(folder):
    with started_kernel(folder) as kernel:
        kernel.run(SETUP)
        yield kernel


def losses_of(trial):
    (name,) = trial.tensor_names(collection="losses")
    return trial.tensor(name).series(mode=modes.TRAIN)[1]


def test_a_model_and_an_optimizer_that_exist_are_recorded_and_train_as_without(kernel, folder):
    kernel.run("build(); train(120); plain = weights(); build(); before = patched.state()")
    kernel.run("with record('existing') as run:\n    train(120)\n    inside = patched.leftovers(before)")
    trial = create_trial(folder / "existing")
    assert kernel.value("weights() == plain")
    assert (trial.status, trial.gaps, trial.step_count(modes.TRAIN)) == ("completed", [], 120)
    np.testing.assert_allclose(losses_of(trial), kernel.value("losses"), rtol=1e-6)
    rates = trial.tensor("scalar/learning_rate").series(mode=modes.TRAIN)[1]
    np.testing.assert_allclose(rates, 0.01 * 0.999 ** np.arange(120))
    assert [event["name"] for event in trial.events("model")] == ["Sequential"]
    assert trial.tensor("gradient/Sequential_0.weight").steps(modes.TRAIN)[0] == 0
    assert diagnose(trial).findings == ()
    assert trial.metadata["seeds"] == {"torch": 5}
    assert {"torch.nn.Module.__call__", "__main__.clip_grad_norm_."} <= set(kernel.value("inside"))
    assert kernel.value("patched.leftovers(before)") == []
    assert not kernel.value("patched.is_ours(optimizer.step)")


def test_each_rerun_is_an_attempt_and_keeps_its_own_trial(kernel, folder):
    kernel.run("runs = []; before = patched.state()")
    for steps in (30, 40):
        kernel.run(f"with record('reruns') as run:\n    build(kind=torch.optim.RMSprop); train({steps})\nruns += [run]")
    kernel.run("with record('reruns') as run:\n    train(5)\nruns += [run]")
    assert kernel.value("[run.trial.attempt for run in runs]") == [0, 1, 2]
    assert [len(losses_of(create_trial(folder / "reruns", attempt=n))) for n in range(3)] == [30, 40, 5]
    assert kernel.value("patched.leftovers(before)") == []


def test_an_exception_reaches_the_cell_and_ends_the_attempt(kernel):
    for error, status in (("ZeroDivisionError", "failed"), ("KeyboardInterrupt", "stopped")):
        kernel.run(f"build()\nwith record() as run:\n    train(3)\n    raise {error}", error=error)
        assert kernel.value("[run.trial.status, run.trial.step_count()]") == [status, 3]
    kernel.run("with record() as run:\n    train(4)\n    so_far = [run.trial.status, run.trial.step_count()]")
    assert kernel.value("[*so_far, run.trial.status]") == ["running", 4, "completed"]


def test_a_config_and_bad_arguments(kernel):
    config = {"CollectionConfigurations": [{"CollectionName": "weights", "CollectionParameters": {"save_interval": 1}}]}
    kernel.run(f"build(); first = model[0].weight.tolist()\nwith record(config={config}) as run:\n    train(2)")
    assert kernel.value("run.trial.tensor('Sequential_0.weight').value(0).tolist() == first")
    assert "save_interval" in kernel.run("record(config={'HookParameters': {'save_intervl': 1}})", "ConfigError").stderr
    assert "is a file" in kernel.run("with record('kernel.json/trial'): train(1)", "StoreError").stderr
    assert "Nothing captured" in kernel.run("with record() as run: pass").stderr


def test_a_compiled_model_and_a_scheduler_that_is_never_stepped(kernel):
    kernel.run("build(); fast = torch.compile(model, backend='eager'); train(2, run=fast)")
    kernel.run("with record() as run:\n    train(130, schedule=False, run=fast)")
    assert "scheduler_misused" in kernel.value("[finding.rule for finding in diagnose(run.trial).findings]")


def test_a_diagnosis_a_diff_and_a_comparison_show_as_text_and_html(kernel):
    kernel.run("build(kind=torch.optim.SGD)\nwith record('<b>$good$') as good: train(60)")
    kernel.run("build(30, torch.optim.SGD)\nwith record('bad') as bad: train(60)")
    (verdict,) = kernel.run("diagnose(bad.trial)").displays
    (difference,) = kernel.run("diff(good.trial, bad.trial)").displays
    (comparison,) = kernel.run("compare([good.path, bad.path])").displays
    for form in ("text/plain", "text/html"):
        assert "learning_rate_too_high" in comparison[form]
        assert "learning_rate_too_high at step" in verdict[form]
        assert "Fix: " in verdict[form]
        assert "0.01" in difference[form]
        assert "Diagnosis(" not in verdict[form]
        assert "Diff(" not in difference[form]
    assert "&lt;b&gt;$good$</code>" in difference["text/html"]


def test_the_extension_shows_a_verdict_under_each_cell_that_trains(kernel, folder):
    earlier = set(folder.glob("trials-out/*"))
    kernel.run("before = patched.state()")
    kernel.run("%load_ext tensortap.ipython")
    try:
        quiet = [kernel.run("import numpy; numpy.random.seed(3); build()"), kernel.run("_ = model(x)")]
        assert set(folder.glob("trials-out/*")) == earlier
        healthy = [kernel.run("train(150)"), kernel.run("%%capture\ntrain(150)")]
        bad = kernel.run("build(30, torch.optim.SGD); train(60)")
        failed = kernel.run("build(); train(2); model(x[:, :5])", error="RuntimeError")
        nested = kernel.run("with record('nested') as run: build(); train(7)")
        quiet.append(kernel.run("with torch.no_grad(): _ = model(x)"))
    finally:
        kernel.run("%unload_ext tensortap.ipython")
    assert [(one.displays, one.stderr) for one in (*quiet, nested)] == [([], "")] * 4
    for output in healthy:
        assert "No problem found" in output.texts[0], output.texts
    assert "learning_rate_too_high" in bad.displays[0]["text/html"]
    assert "attempt=2" in bad.texts[0]
    assert "The run failed" in failed.texts[0]
    (path,) = set(folder.glob("trials-out/*")) - earlier
    assert create_trial(path).attempts == 4
    assert create_trial(path, attempt=0).metadata["seeds"] == {"numpy": 3, "torch": 5}
    assert len(losses_of(create_trial(folder / "nested"))) == 7
    assert kernel.run("train(3)").displays == []
    assert kernel.value("patched.leftovers(before)") == []
