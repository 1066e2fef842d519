"""The quick part of benchmarks/diagnosis: real training runs, each of which must get exactly the right verdict."""

import runpy

from tensortap.trials.rules.builtin import BUILT_IN_RULES, base
from tests.support import REPOSITORY

SUITE = runpy.run_path(str(REPOSITORY / "benchmarks" / "diagnosis" / "run.py"))
#: These have tests of their own, or are only ever symptoms.
NOT_IN_THE_SUITE = {
    "run_ended_badly",
    "nothing_captured",
    "incomplete_record",
    "gradients_blow_up",
    "loss_diverges",
    "metric_watched_in_wrong_direction",
    "accuracy_at_chance",
    "reward_collapses",
    "logged_loss_not_finite",
    "logs_hide_non_finite_loss",
    *(rule.name for rule in BUILT_IN_RULES if rule.family == base.SPEED),
}


def test_each_fault_is_named_and_no_healthy_run_gets_a_warning(tmp_path):
    SUITE["record"](tmp_path, quick=True)
    results = [SUITE["judge"](folder) for folder in sorted(tmp_path.iterdir())]
    wrong = [result for result in results if not result.is_right]
    for result in wrong:
        SUITE["show"](result)
    assert [result.labels["name"] for result in wrong] == []
    assert [path.parent.name for path in tmp_path.glob("*/output") if "stopped recording" in path.read_text()] == []

    causes = [result.labels["cause"] for result in results]
    assert set(causes) >= {rule.name for rule in BUILT_IN_RULES} - NOT_IN_THE_SUITE
    assert causes.count(None) >= 15
    assert {result.nan[1] for result in results if result.nan} == {"input", "forward", "loss", "backward", "update"}
