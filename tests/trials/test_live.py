"""Trials that are being written, have several writers, or are damaged."""

import json
import random
import threading
import time

import numpy as np
import pytest

from smdebug import modes
from smdebug.exceptions import NoMoreData, StepNotYetAvailable
from tensortap.core.errors import FormatError
from tensortap.core.format.keys import Stream, parse_index
from tensortap.core.format.markers import Markers
from tensortap.core.format.segment import Column, Contents, Listed, Shard, merge_segments, write_segment
from tensortap.core.kinds import Kind, TensorInfo
from tensortap.core.stores import FolderStore
from tensortap.core.stores.ahead import ReadAhead
from tensortap.injector.recording import compactor, writer
from tensortap.trials import create_trial, no_refresh
from tensortap.trials.reader import cache, view
from tensortap.trials.reader.cache import CachedReads
from tests.support import wait_for
from tests.support.recording import Recording, record_sample, weight


@pytest.fixture(autouse=True)
def quick_flushes(monkeypatch):
    monkeypatch.setattr(writer, "FLUSH_SECONDS", 0)
    monkeypatch.setattr(writer, "_DRAIN_SECONDS", 0.01)


def opened(folder, streams=1):
    deadline = time.monotonic() + 60
    while len(list(folder.glob("index/*.start.json"))) < streams and time.monotonic() < deadline:
        time.sleep(0.01)
    return create_trial(folder)


def test_a_slow_last_merge_is_given_up_and_the_run_still_reads_as_completed(tmp_path, monkeypatch):
    read = ReadAhead.read
    monkeypatch.setattr(ReadAhead, "read", lambda *details: time.sleep(0.2) or read(*details))
    monkeypatch.setattr(compactor, "_SECONDS_TO_FINISH", 0.1)
    monkeypatch.setattr(writer, "PATIENCE_SECONDS", 5)
    recording = Recording(tmp_path)
    for step in range(3):
        recording.step({f"loss/{number}": float(step) for number in range(100)})
        opened(tmp_path).wait_for_steps([step], timeout=60)
    recording.close()
    trial = create_trial(tmp_path)
    assert (trial.status, trial.gaps, trial.tensor("loss/99").series()[1].tolist()) == ("completed", [], [0, 1, 2])
    assert len(list(tmp_path.glob("index/*.safetensors"))) >= 3
    assert not list(tmp_path.glob("index/*.safetensors.*"))


def test_a_reader_follows_a_job_through_its_merges(tmp_path):
    recording = Recording(tmp_path)
    recording.step({"loss": 0.0})
    trial = opened(tmp_path)
    trial.wait_for_steps([0], timeout=60)
    assert trial.status == "running"
    with pytest.raises(StepNotYetAvailable):
        trial.tensor("loss").value(1)
    with pytest.raises(StepNotYetAvailable, match="timeout"):
        trial.wait_for_steps([1], timeout=0.1)

    def train():
        for step in range(1, 600):
            recording.step({"loss": float(step)})
            time.sleep(0.002)
        recording.close("stopped")

    threading.Thread(target=train).start()
    lengths = []
    while trial.status == "running":
        steps, values = trial.tensor("loss").series()
        assert steps.tolist() == values.tolist() == list(range(len(steps)))
        lengths.append(len(steps))
    assert lengths == sorted(lengths)
    assert (trial.status, trial.steps(), trial.gaps) == ("stopped", list(range(600)), [])


@pytest.mark.parametrize("seed", range(3))
def test_a_reader_that_is_outrun_by_merges_gets_whole_series(tmp_path, monkeypatch, seed):
    """The job flushes and merges in the middle of every listing, and before every read."""
    store, stream, rng = FolderStore(str(tmp_path)), Stream.new("0123abcd", "worker"), random.Random(seed)
    column, segments = Column("loss", "float64", 0, ("value",)), []
    entries, read = FolderStore._entries, CachedReads._read

    def run_job(flushes):
        for _ in range(flushes):
            step = segments[-1].last + 1 if segments else 0
            listed = {"loss": Listed(TensorInfo("loss", Kind.LOSS))}
            contents = Contents(np.array([[1.0, step, step, 0, 0]]), listed, [], {"TRAIN": step + 1})
            segments.append(
                write_segment(store, stream, step, contents, {column: np.array([1.0, step, step]).data.cast("B")})
            )
            while len(segments) >= 8 and len({key.last - key.first for key in segments[-8:]}) == 1:
                segments[-8:] = [merge_segments(store, segments[-8:])]

    Markers(store, stream).start({})
    run_job(20)
    trial = create_trial(tmp_path)
    trial.dynamic_refresh = False
    monkeypatch.setattr(FolderStore, "_entries", lambda *at: (entries(*at), run_job(rng.randrange(4, 16)))[0])
    monkeypatch.setattr(CachedReads, "_read", lambda *at: (run_job(rng.randrange(4)), read(*at))[1])
    lengths = [20]
    for _ in range(8):
        trial.refresh_data()
        steps, values = trial.tensor("loss").series()
        assert steps.tolist() == values.tolist() == list(range(len(steps)))
        lengths.append(len(steps))
    assert lengths == sorted(lengths)
    assert lengths[-1] > 20


def test_no_refresh_holds_the_view_still(tmp_path):
    recording = Recording(tmp_path)
    recording.step({"loss": 0.0})
    trial = opened(tmp_path)
    with no_refresh(trial):
        recording.close()
        time.sleep(0.3)
        assert trial.status == "running"
    assert trial.status == "completed"


def test_a_job_that_falls_silent_is_lost_and_nothing_waits_for_it(tmp_path, monkeypatch):
    record_sample(tmp_path)
    next(tmp_path.glob("index/*.end.json")).unlink()
    assert create_trial(tmp_path).status == "running"
    monkeypatch.setattr(view, "LOST_AFTER_SECONDS", 0)
    trial = create_trial(tmp_path)
    assert (trial.status, [gap.what for gap in trial.gaps]) == ("lost", ["The last few seconds"])
    with pytest.raises(NoMoreData):
        trial.wait_for_steps([99])


def test_a_step_is_complete_once_every_running_worker_has_passed_it(tmp_path):
    workers = [Recording(tmp_path, rank, 2, include_workers="all") for rank in (0, 1)]
    for rank, steps in enumerate((3, 1)):
        for step in range(steps):
            workers[rank].step({"loss": 10.0 * rank + step})
    trial = opened(tmp_path, 2)
    deadline = time.monotonic() + 60
    while (trial.steps(), trial.steps(show_incomplete_steps=True)) != ([0], [0, 1, 2]):
        assert time.monotonic() < deadline
    workers[0].close()
    workers[1].close("failed")
    trial.refresh_data()
    assert (trial.status, trial.attempts, trial.steps()) == ("failed", 1, [0, 1, 2])
    assert trial.tensor("loss").value(0, worker="worker_1") == 10


def test_shards_are_merged_at_the_steps_that_have_them_all(tmp_path):
    for rank, rows in enumerate([slice(0, 2), slice(2, 3), slice(0, 2), slice(3, 3)]):
        recording = Recording(
            tmp_path, rank, 4, reductions="std", save_raw_tensor=True, save_interval=2 if rank == 1 else 1
        )
        for step in range(4):
            recording.step({"w": (weight(step)[rows], Shard((3, 4), (rows.start, 0)))})
        recording.close()
    tensor = create_trial(tmp_path).tensor("w")
    np.testing.assert_array_equal(tensor.value(2), weight(2))
    np.testing.assert_allclose(tensor.series("std"), [[0, 2], [weight(0).std(), weight(2).std()]], rtol=1e-6)


def test_a_second_run_into_a_path_overwrites_nothing(tmp_path):
    for loss in (1.0, 2.0):
        recording = Recording(tmp_path)
        recording.step({"loss": loss})
        recording.close()
        time.sleep(0.002)
    assert create_trial(tmp_path).attempts == 2
    assert [create_trial(tmp_path, attempt=n).tensor("loss").value(0) for n in (0, 1, -1)] == [1, 2, 2]


def test_a_series_costs_a_few_small_reads_however_many_steps_and_tensors_there_are(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "FLUSH_SECONDS", 0.05)
    recording = Recording(tmp_path)
    for step in range(2000):
        recording.step({f"loss/{number}": float(step) for number in range(100)})
    recording.close()
    sizes, read = [], FolderStore.read
    monkeypatch.setattr(FolderStore, "read", lambda *details: sizes.append(len(data := read(*details))) or data)
    assert create_trial(tmp_path).tensor("loss/7").series()[1].tolist() == list(range(2000))
    assert len(sizes) == 3
    assert sum(sizes) < cache._WHOLE_UP_TO / 10


def test_a_damaged_object_is_named_and_the_rest_stays_readable(tmp_path):
    record_sample(tmp_path)
    (damaged,) = tmp_path.glob("tensors/*/*-train-1.safetensors")
    damaged.write_bytes(damaged.read_bytes()[:-9])
    tensor = create_trial(tmp_path).tensor("gradient/Net_fc.weight")
    with pytest.raises(FormatError, match=damaged.name):
        tensor.value(1, modes.TRAIN)
    np.testing.assert_array_equal(tensor.value(2, modes.TRAIN), -weight(2))
    (segment,) = tmp_path.glob("index/*.safetensors")
    segment.write_bytes(segment.read_bytes().replace(b"loss", b"lose"))
    with pytest.warns(UserWarning, match=segment.name):
        assert any(segment.name in gap.reason for gap in create_trial(tmp_path).gaps)


def test_a_newer_format_is_refused(tmp_path):
    record_sample(tmp_path)
    (start,) = tmp_path.glob("index/*.start.json")
    start.write_text(json.dumps({"format": 99}))
    with pytest.raises(FormatError, match=r"format 99.*Upgrade"):
        create_trial(tmp_path)


def test_following_a_job_fetches_only_its_new_records_even_when_they_are_merged(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "FLUSH_SECONDS", 600)
    recording, fetched, read = Recording(tmp_path, reductions="mean"), [], FolderStore.read

    def counted(store, *span):
        data = read(store, *span)
        fetched.append(len(data) * (threading.current_thread() is threading.main_thread()))
        return data

    def train(steps):
        for step in steps:
            recording.step({f"w{number}": weight(step) for number in range(20)})
        recording.recorder.flush(upload=False)

    train(range(500))
    trial = create_trial(tmp_path)
    assert len(trial.tensor("w3").series("mean")[0]) == 500
    for step in range(500, 510):
        train([step])
    wait_for(lambda: list(tmp_path.glob("index/*.000000000-000000007-*.safetensors")), "a merge")
    monkeypatch.setattr(FolderStore, "read", counted)
    trial.refresh_data()
    assert trial.tensor("w3").series("mean")[1].tolist() == [weight(step).mean() for step in range(510)]
    segments = parse_index(FolderStore(str(tmp_path)).list("index"))[0].segments
    assert sum(fetched) < sum(key.head for key in segments) + 20_000 < 500 * 20 * 88 // 10
    recording.close()
