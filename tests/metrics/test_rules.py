"""The rules on a script's own metrics: real training for the accuracy, and drawn curves for the reward."""

import numpy as np
import pytest
import torch
from torch import nn

from tensortap.injector.session import running
from tensortap.sdk import record
from tensortap.trials import diagnose
from tests.metrics.test_placement import play


def reported(trial):
    """Each finding by its rule, whether or not another explains it."""
    return {one.rule: one for finding in diagnose(trial).findings for one in (finding, *finding.evidence)}


def train(folder, name, score, steps=200):
    torch.manual_seed(0)
    x = torch.randn(2400, 8)
    y = x[:, :4].argmax(1)
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    with record(folder) as run:
        for step in range(1, steps + 1):
            rows = torch.randint(2000, (32,))
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
            if step % 20 == 0:
                with torch.no_grad():
                    value = score(model(x[2000:]).argmax(1), y[2000:])
                running().metrics.add(name, (float(value),), "test")
    return reported(run.trial)


def right(predicted, labels):
    return (predicted == labels).float().mean()


def misaligned(predicted, labels):
    return right(predicted, labels.roll(1))


@pytest.mark.parametrize(
    ("name", "score", "steps", "severity"),
    [
        ("val/accuracy", misaligned, 200, "warning"),
        ("test_acc", lambda *both: 100 * misaligned(*both), 200, "warning"),
        ("val/accuracy", misaligned, 40, "note"),
        ("val/accuracy", right, 200, None),
        ("test_acc", lambda *both: 100 * right(*both), 200, None),
        ("domain_acc", misaligned, 200, None),
    ],
)
def test_accuracy(tmp_path, name, score, steps, severity):
    finding = train(tmp_path, name, score, steps).get("accuracy_at_chance")
    assert (finding and (finding.severity, finding.where)) == (severity and (severity, f"scalar/{name}"))


def rewards(folder, name, values):
    return reported(play(folder, [item for value in values for item in ("T", (name, value))])).get("reward_collapses")


def curve(levels, noise, seed, count=200):
    smooth = np.interp(np.linspace(0, 1, count), *zip(*levels.items(), strict=True))
    return smooth + noise * np.random.default_rng(seed).normal(size=count)


@pytest.mark.parametrize(
    ("levels", "noise", "count"),
    [
        ({0: 20, 0.5: 200, 0.6: 200, 0.62: 10, 1: 10}, 15, 200),
        ({0: -1200, 0.4: -200, 0.6: -200, 0.62: -1300, 1: -1300}, 100, 200),
        ({0: 0.8, 0.6: 0.9, 0.62: 0.05, 1: 0.05}, 0.05, 200),
        ({0: 0.1, 0.6: 0.9, 0.62: 0.1, 1: 0.1}, 0.02, 20),
    ],
)
def test_a_reward_that_collapses(tmp_path, levels, noise, count):
    finding = rewards(tmp_path, "charts/episodic_return", curve(levels, noise, 0, count))
    assert finding.is_problem
    assert finding.step == pytest.approx(0.61 * count, abs=0.06 * count)


HEALTHY = {
    "rises": lambda seed: curve({0: 20, 1: 200}, 40, seed),
    "flat and noisy": lambda seed: curve({0: 0, 1: 0}, 1, seed),
    "short and noisy": lambda seed: curve({0: 0, 1: 0.5}, 1, seed, 12),
    "dips and recovers": lambda seed: curve({0: 20, 0.4: 200, 0.5: 20, 0.7: 200, 1: 190}, 10, seed),
    "gives back a little": lambda seed: curve({0: 20, 0.6: 500, 1: 380}, 20, seed),
    "sparse": lambda seed: curve({0: -1.5, 1: -1.2}, 1, seed) > 0,
    "a running mean": lambda seed: np.convolve(curve({0: 22, 1: 22}, 12, seed, 300), np.ones(100) / 100, "valid"),
}


@pytest.mark.parametrize("kind", HEALTHY)
def test_healthy_rewards(tmp_path, kind):
    assert [seed for seed in range(4) if rewards(tmp_path / str(seed), "reward", HEALTHY[kind](seed))] == []


def test_rewards_that_fall_by_design(tmp_path):
    falling = curve({0: 0, 0.3: 1, 1: -5}, 0.1, 0)
    assert not any(rewards(tmp_path / str(n), name, falling) for n, name in enumerate(["rewards/chosen", "reward_std"]))


def test_a_logged_loss_that_is_not_finite(tmp_path):
    def found(folder, values):
        script = [item for value in values for item in ("T", ("val_loss", value))]
        return reported(play(folder, script)).get("logged_loss_not_finite")

    assert found(tmp_path / "bad", [1, 1, np.nan, np.nan, np.nan]).step == 2
    assert found(tmp_path / "empty at first", [np.nan, 1, 1]) is None
