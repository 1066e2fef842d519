"""Two ranks under torchrun. The scripts print their count of collectives, so equal output means that we added none."""

import numpy as np
import pytest

from smdebug import modes
from tests.pytorch.running import EVERYTHING, HEALTH, SCRIPTS, assert_statistics, assert_unchanged, assert_values
from tests.support.s3 import free_ports


@pytest.fixture
def torchrun(fresh):
    def run(case, config=None):
        launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
        return fresh(*launch, f"--master-port={free_ports(1)[0]}", SCRIPTS / "distributed.py", case, config=config)

    return run


def test_ddp_gives_each_rank_its_own_values_and_loaders_write_nothing(torchrun):
    plain, watched = torchrun("ddp"), torchrun("ddp", EVERYTHING)
    assert_unchanged(watched, plain)
    trial = watched.trial
    assert (trial.workers(), trial.status, trial.attempts) == (["worker_0", "worker_1"], "completed", 1)
    assert len(list((watched.folder / "trial/index").glob("*.start.json"))) == 2
    for rank in (0, 1):
        assert_values(trial, plain.truth(rank), f"worker_{rank}")
    assert trial.tensor("Net_fc1.weight").workers(0) == ["worker_0", "worker_1"]


def test_a_nan_on_one_rank_is_traced_to_it_though_only_the_first_saves(torchrun):
    plain = torchrun("ddp_with_a_nan")
    watched = torchrun("ddp_with_a_nan", {"CollectionConfigurations": [{"CollectionName": "weights"}]})
    assert sorted(watched.stdout.splitlines()) == sorted(plain.stdout.splitlines())
    incident = watched.trial.incident()
    assert (incident.step, incident.stage, incident.worker) == (6, "input", "worker_1")
    assert watched.trial.tensor("Net_fc1.weight").workers(0) == ["worker_0"]


def test_fsdp_shards_are_merged_into_whole_tensors_and_their_statistics(torchrun):
    plain = torchrun("fsdp")
    truth = plain.truth()
    only_first_worker = {"HookParameters": {"save_all": True, "save_interval": 1}}
    for config, compare in ((only_first_worker, assert_values), (HEALTH, assert_statistics)):
        watched = torchrun("fsdp", config)
        assert_unchanged(watched, plain)
        compare(watched.trial, truth)
        assert watched.trial.gaps == []
    before, after = (truth["Sequential_0.weight", "TRAIN", step] for step in (1, 2))
    ratio = watched.trial.tensor("Sequential_0.weight").reduction_value(1, "update_ratio", modes.TRAIN)
    assert ratio == pytest.approx(np.linalg.norm(after - before) / np.linalg.norm(before), rel=1e-5)
    assert watched.trial.tensor("Sequential_0.weight").shape(0, modes.TRAIN) == (9, 6)
