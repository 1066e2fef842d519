import math

import pytest

from tests.ray.conftest import SCRIPTS


@pytest.fixture
def run(on_ray):
    return on_ray("operators", "python", SCRIPTS / "operators.py")


def test_register_returns_what_it_was_given(run):
    assert run["one"] == ["Sequential", "SGD"]
    assert run["several"] == [["Sequential", "Net"], ["SGD", "SGD"], ["MSELoss", "function"], "StepLR"]


def test_schedulers_step_as_often_as_asked(run):
    assert run["rates"] == {"batch": 0.2 / 16, "epoch": 0.1, "manual": 0.2}


def test_properties(run):
    assert run["properties"] == {
        "config": {"a": 1},
        "device": "cpu",
        "device_ids": None,
        "world_rank": 3,
        "use_gpu": False,
        "use_fp16": False,
        "use_tqdm": True,
        "scheduler_step_freq": "manual",
    }


def test_fp16_trains_in_half_precision_and_validation_has_no_gradients(run):
    assert run["modes"] == [["torch.float16", True, True], ["torch.float16", False, False]]
    for metric in ("train_loss", "val_loss"):
        assert run["fp16"][metric] == pytest.approx(run["expected"][metric], rel=0.01)


def test_a_batch_may_have_several_features_and_no_classes(run):
    assert run["two features"]["num_samples"] == 7
    assert math.isnan(run["two features"]["val_accuracy"])


@pytest.mark.parametrize(
    ("loader", "training", "validation"),
    [
        ("plain", [[[0, 2], [4]], [[1, 3], [0]]], [[[0, 2], [4]], [[1, 3]]]),
        ("batch sampler", [[[0, 1], [3, 4, 5]], [[2], [0, 1]]], [[[0, 1], [3, 4, 5]], [[2]]]),
        ("iterable", [[[0, 1, 2, 3, 4]]] * 2, [[[0, 1, 2, 3, 4]]] * 2),
        ("own sampler", [[[0, 2]], [[1, 3]]], [[[0, 2]], [[1, 3]]]),
        ("turned off", [[[0, 1, 2]]] * 2, [[[0, 1, 2]]] * 2),
    ],
)
def test_workers_train_on_equal_shares_and_validate_each_sample_once(run, loader, training, validation):
    assert list(zip(*run["shares"][loader], strict=True)) == [tuple(training), tuple(validation)]


def test_a_random_order_is_shared_and_changes_with_the_epoch(run):
    first, second, subset = (
        [sample for training, _ in run["shares"][name] for sample in training[0]]
        for name in ("shuffled", "shuffled again", "subset")
    )
    assert sorted(first) == sorted(second) == list(range(20))
    assert first != second
    assert sorted(subset) == [3, 5, 7, 9]


def test_metrics_are_weighted_by_samples(run):
    averages = {"batch_count": 2, "num_samples": 4, "loss": 2.5, "rare": 7}
    assert run["meters"] == {**averages, "last_loss": 3, "last_rare": 7, "last_name": "b"}
    assert run["over workers"] == {"num_samples": 4, "loss": 2.5, "epoch": 2, "name": "a", "profile": {"s": 7}}


@pytest.mark.parametrize(
    ("mistake", "kind", "words"),
    [
        ("no frequency", "ValueError", "no scheduler_step_freq"),
        ("no criterion", "RuntimeError", "self.criterion, which is not set"),
        ("dict batch", "RuntimeError", "(*features, target), and got a dict"),
        ("no model", "ValueError", "models holds a type"),
        ("bad frequency", "ValueError", "Did you mean 'epoch'?"),
        ("no workers", "ValueError", "num_workers is 0"),
        ("an instance", "ValueError", "not an instance"),
        ("nothing", "ValueError", "nothing to train"),
        ("half the creators", "ValueError", "optimizer_creator is None"),
    ],
)
def test_a_mistake_is_named(run, mistake, kind, words):
    assert kind in run["refusals"][mistake]["types"]
    assert words in run["refusals"][mistake]["message"]
