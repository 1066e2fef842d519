"""Our estimators take the official package's debugger objects."""

import pytest

from tests.official.conftest import SCRIPTS, extra_of, quiet_sdk
from tests.support.offline import program, run_offline
from tests.support.once import once


@pytest.fixture
def run(version, tmp_path_factory):
    command = program(extra_of(version)), SCRIPTS / "objects.py"
    return once(tmp_path_factory, f"objects-{version}", lambda cwd: run_offline(*command, cwd=cwd, **quiet_sdk(cwd)))


def test_they_mean_what_ours_do(run):
    assert run["official"] == run["mixed"] == run["ours"]
    assert (run["official"]["trial"], run["official"]["inside"]) == ("s3://bucket/runs/job/debug-output", "/in")
    assert [rule["Actions"] for rule in run["official"]["Rules"]] == [["stop"], [], ["stop"]]


def test_every_built_in_rule_is_taken_with_its_collections(run):
    assert len(set(run["built in"])) == 21


def test_the_profilers_config_and_rule_are_taken(run):
    assert run["profiler"]["HookParameters"].items() >= {"profile_start_step": 2, "profile_steps": 3}.items()
    assert [rule["RuleConfigurationName"] for rule in run["profiler"]["Rules"]] == ["ProfilerReport"]


@pytest.mark.parametrize(
    ("rule", "words"),
    [("email", "Webhook"), ("own image", "image of its own")],
)
def test_what_we_cannot_do_is_refused(run, rule, words):
    assert run["refusals"][rule].startswith("ConfigError")
    assert words in run["refusals"][rule]


def test_our_own_estimator_needs_no_add_debugger(run):
    assert "directly" in run["our estimator"]
