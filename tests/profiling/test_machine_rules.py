"""SageMaker's profiler rules, on trials with a known load."""

import time

import pytest

from tensortap.core.config import RuleSpec
from tensortap.core.format.usage import MACHINE, USAGE
from tensortap.injector.recording.usage import UsageMeter
from tensortap.trials import create_trial
from tensortap.trials.rules import evaluate
from tensortap.trials.rules.specs import built_in_rule
from tests.support.recording import Recording

GPU_RULES = ("BatchSize", "CPUBottleneck", "GPUMemoryIncrease", "IOBottleneck", "LoadBalancing", "LowGPUUtilization")
BUSY = {"cpu": 0.5, "io": 0, "gpu": 0.95, "memory": lambda second: 0.8}


def record(folder, loads):
    for rank, load in enumerate(loads):
        recording = Recording(folder, rank=rank, size=len(loads), token="0123abcd")
        recording.step({"loss": 1.0})
        for second in range(60):
            cpu = [second, second * load["cpu"], second * load["io"]]
            recording.recorder.add_row(MACHINE, second, [second, *cpu, load["gpu"], 0])
            recording.recorder.add_row(USAGE, second, [second, 0, 0, 0, load["memory"](second), 1, 0, 0, 0])
        recording.close()
    return create_trial(folder)


def fires(trial, name, **parameters):
    outcome = evaluate(built_in_rule(RuleSpec(name, name, parameters)), trial)
    assert outcome.skipped is None
    return any(finding.is_problem for finding in outcome.findings)


@pytest.mark.parametrize(
    ("loads", "expected"),
    [
        ([{}], set()),
        ([{"gpu": 0.3, "memory": lambda second: 0.2}], {"BatchSize", "LowGPUUtilization"}),
        ([{"gpu": 0.05, "cpu": 0.95}], {"CPUBottleneck", "LowGPUUtilization"}),
        ([{"gpu": 0.05, "cpu": 0.1, "io": 0.8}], {"IOBottleneck", "LowGPUUtilization"}),
        ([{"memory": lambda second: 0.75 + 0.2 * (second > 30)}], {"GPUMemoryIncrease"}),
        ([{}, {"gpu": 0.75}], {"LoadBalancing"}),
    ],
)
def test_each_rule_fires_on_its_load_alone(tmp_path, monkeypatch, loads, expected):
    monkeypatch.setattr(UsageMeter, "sample", lambda *_: None)
    trial = record(tmp_path, [BUSY | load for load in loads])
    assert {name for name in GPU_RULES if fires(trial, name)} == expected
    (note,) = evaluate(built_in_rule(RuleSpec("usage", "OverallSystemUsage")), trial).findings
    assert f"GPU {100 * (BUSY | loads[0])['gpu']:.0f}% and" in note.message


def test_step_outliers_and_a_late_first_step(tmp_path, monkeypatch):
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now)
    recording = Recording(tmp_path)
    recording.recorder.flush(upload=False)
    now += 180
    for step in range(400):
        now += 2 if step % 30 == 29 else 0.1
        recording.step({"loss": 1.0})
    recording.close()
    trial = create_trial(tmp_path)
    assert [fires(trial, "StepOutlier", n_outliers=count) for count in (12, 13)] == [True, False]
    assert [fires(trial, "MaxInitializationTime", threshold=minutes) for minutes in (2, 4)] == [True, False]
