"""The objects that configure a hook, and smdebug's import paths."""

import importlib
import pkgutil
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import smdebug
from smdebug import ReductionConfig, SaveConfig, SaveConfigMode, modes
from smdebug.core.access_layer import has_training_ended
from smdebug.core.collection import Collection
from smdebug.core.reduction_config import ALLOWED_NORMS, ALLOWED_REDUCTIONS
from smdebug.exceptions import SMDebugError
from smdebug.profiler.utils import str2bool
from tensortap.core.config import parse_config
from tensortap.core.errors import ConfigError
from tests.support.recording import record_sample

STEPS = st.integers(0, 30)
SCHEDULES = st.builds(SaveConfigMode, st.integers(1, 9), STEPS, st.none() | STEPS, st.lists(STEPS, max_size=4))
REDUCTIONS, NORMS = (st.lists(st.sampled_from(names), unique=True) for names in (ALLOWED_REDUCTIONS, ALLOWED_NORMS))
FORMS = st.builds(ReductionConfig, REDUCTIONS, REDUCTIONS, NORMS, NORMS, st.booleans(), st.booleans())
quickly = settings(max_examples=40, derandomize=True, deadline=None, database=None)


@quickly
@given(SCHEDULES, STEPS)
def test_a_step_is_saved_if_it_is_listed_or_in_range_and_divisible(config, step):
    in_range = step in range(config.start_step, 99 if config.end_step is None else config.end_step)
    expected = step in config.save_steps or (in_range and step % config.save_interval == 0)
    assert SaveConfig({modes.EVAL: config}).should_save_step(modes.EVAL, step) == expected


@quickly
@given(st.dictionaries(st.sampled_from(modes), SCHEDULES), FORMS)
def test_a_collection_survives_json(schedules, form):
    collection = Collection("mine", ["a,b"], ["c"], form, schedules)
    back = Collection.from_json(collection.to_json())
    assert back == collection != Collection("mine")
    assert vars(back.reduction_config) == vars(form)
    assert all(vars(back.save_config.get_save_config(mode)) == vars(own) for mode, own in schedules.items())


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: SaveConfig(save_interval=0), "save_interval is 0. Use a whole number of 1 or more"),
        (lambda: SaveConfig(save_steps=3), "Use a list of steps"),
        (lambda: SaveConfig(100), "Did you mean save_interval=100"),
        (lambda: SaveConfig({modes.TRAIN: 5}), "Use a SaveConfigMode"),
        (lambda: ReductionConfig(["varience"]), "Did you mean 'variance'"),
        (lambda: Collection("mine", reduction_config=["mean"]), "Use a ReductionConfig"),
    ],
)
def test_a_bad_setting_is_refused_at_once(misuse, message):
    with pytest.raises(SMDebugError, match=message):
        misuse()


def test_a_launcher_takes_a_near_miss_of_a_built_in_collection_only_if_that_is_meant():
    with pytest.raises(ConfigError, match="an empty one if the script fills it"):
        parse_config({"CollectionConfigurations": [{"CollectionName": "weight"}]})
    entry = {"CollectionName": "weight", "CollectionParameters": {"include_regex": ""}}
    assert parse_config({"CollectionConfigurations": [entry]}).requested == ("weight",)


def test_helpers_that_scripts_import(tmp_path):
    assert [str2bool(word) for word in ("Yes", "true", "1", True, "off", "False", False)] == [True] * 4 + [False] * 3
    with pytest.raises(ValueError, match="not a boolean"):
        str2bool("perhaps")
    assert not has_training_ended(tmp_path)
    record_sample(tmp_path)
    assert has_training_ended(tmp_path)


def test_smdebug_defines_nothing_of_its_own():
    names = [found.name for found in pkgutil.walk_packages(smdebug.__path__, "smdebug.")]
    assert {"smdebug.pytorch.hook", "smdebug.core.json_config"} <= set(names)
    elsewhere = ("mxnet", "tensorflow", "xgboost")
    for module in (importlib.import_module(name) for name in names if name.split(".")[1] not in elsewhere):
        for name in getattr(module, "__all__", ()):
            assert not getattr(getattr(module, name), "__module__", "").startswith("smdebug")


def test_importing_smdebug_loads_no_framework():
    script = "import smdebug, smdebug.core.json_config, sys; assert not {'torch', 'pandas', 'boto3'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
