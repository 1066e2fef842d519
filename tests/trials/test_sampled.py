"""What the rules read of a long run: the right numbers, from one pass over the trial."""

from collections import Counter

import numpy as np
import pytest

from tensortap.core.modes import ModeKeys
from tensortap.trials import create_trial, diagnose
from tensortap.trials.analysis.record import record_of
from tensortap.trials.reader import worker
from tests.support.recording import Recording, weight

NAMES = [f"{prefix}Net_{layer}.weight" for layer in range(10) for prefix in ("", "gradient/")]


@pytest.fixture(scope="module")
def long_run(tmp_path_factory):
    """It has more tensors than the reader keeps columns, and more steps than the rules judge."""
    recording = Recording(folder := tmp_path_factory.mktemp("long"), reductions="min,max,mean,std,l2")
    for step in range(200):
        recording.step({"loss": 1 / (step + 1), **dict.fromkeys(NAMES, weight(step))})
        if step % 50 == 0:
            recording.step({"loss": 9.0, NAMES[0]: np.zeros((3, 4), np.float32)}, ModeKeys.EVAL)
    recording.close()
    return folder


def test_samples_are_of_training_steps_from_the_first_to_the_last(long_run):
    trial = create_trial(long_run).with_health_record()
    record = record_of(trial)
    for statistic, compute in (("l2", np.linalg.norm), ("min", np.min), ("std", np.std)):
        found = record.samples(NAMES[0], statistic)
        assert (found.steps[:8].tolist(), found.steps[-1], len(found) <= 128) == (list(range(8)), 199, True)
        assert found.values == pytest.approx([compute(weight(step)) for step in found.steps], rel=1e-5)
    assert record.shape(NAMES[0]) == (3, 4)


def test_a_diagnosis_reads_each_tensor_once(long_run, monkeypatch):
    reads = Counter()
    read_column = worker.read_column

    def counted(store, segment, column):
        reads[segment.key, column] += column.name.endswith(".weight")
        return read_column(store, segment, column)

    monkeypatch.setattr(worker, "read_column", counted)
    assert diagnose(long_run).checked
    assert {column.name for _, column in +reads} >= set(NAMES)
    assert max(reads.values()) == 1
