"""Which streams are one launch, when each host has a token of its own."""

import pytest

from tensortap.core.format.keys import Stream, StreamListing
from tensortap.trials.reader.attempts import group_attempts


def attempts_of(history):
    """`Ah1of2` is host 1 of 2 with the token A, and `Aw0of1` a worker. They start in this order."""
    listings = []
    for started, word in enumerate(history.split()):
        role = {"h": "host", "w": "worker"}[word[1]]
        rank, size = map(int, word[2:].split("of"))
        listings.append(StreamListing(Stream(started, word[0], role, rank, size, "0000")))
    return group_attempts(listings)


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        pytest.param("Ah1of2 Bh0of2", ["AB"], id="before any worker"),
        pytest.param("Ah0of1 Bh0of1 Bw0of2 Aw1of2", ["AB"], id="known only by their workers"),
        pytest.param("Ah0of2 Bh1of2 Aw0of2 Bw1of2 Ch1of2 Dh0of2 Cw1of2 Dw0of2", ["AB", "CD"], id="run twice"),
        pytest.param("Ah1of2 Bh0of2 Ch1of2 Bw0of2 Cw1of2", ["A", "BC"], id="a node was started alone first"),
        pytest.param("Ah0of2 Bh1of2 Ch1of2 Aw0of2 Cw1of2", ["B", "AC"], id="a node waited for the other's second try"),
        pytest.param("Ah0of2 Bh1of2 Aw0of2 Ch1of2 Dh0of2 Cw1of2 Dw0of2", ["AB", "CD"], id="a worker never began"),
        pytest.param("Ah0of2 Bh1of2 Aw0of2 Bw1of2 Ch1of2 Aw0of2 Cw1of2", ["AB", "AC"], id="a pod was replaced"),
        pytest.param("Ah0of1 Aw0of1 Bh0of1 Bw0of1", ["A", "B"], id="two jobs of one host"),
        pytest.param("Ah2of0 Bh0of0 Ch1of0 Dh1of0", ["ABC", "D"], id="an indexed job, and its rerun"),
        pytest.param("Ah0of2 Bh1of4", ["A", "B"], id="jobs of different sizes"),
    ],
)
def test_hosts_form_launches(history, expected):
    tokens = [{one.stream.token for one in (*attempt.hosts, *attempt.workers)} for attempt in attempts_of(history)]
    assert ["".join(sorted(one)) for one in tokens] == expected


def test_tasks_that_train_alone_have_the_ranks_of_their_hosts():
    (attempt,) = attempts_of("Ah1of3 Aw0of1 Bh2of3 Ch0of3 Cw0of1 Bw0of1")
    assert {one.stream.token: attempt.rank_of(one.stream) for one in attempt.workers} == {"A": 1, "B": 2, "C": 0}
