import pytest

from tests.pytorch.running import EVERYTHING, SCRIPTS, assert_same_steps, assert_unchanged, assert_values


@pytest.mark.parametrize("case", ["hugging_face", "lightning"])
def test_a_library_loop_is_unchanged_and_captured(fresh, case):
    plain = fresh(SCRIPTS / "libraries.py", case)
    watched = fresh(SCRIPTS / "libraries.py", case, config=EVERYTHING)
    assert_unchanged(watched, plain)
    assert_values(watched.trial, plain.truth())
    assert_same_steps(watched.trial, plain.truth())
    assert (watched.trial.status, watched.trial.gaps, watched.trial.incident()) == ("completed", [], None)
