import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tensortap.trials import create_trial
from tests.support import missing
from tests.support.recording import Recording, weight


@pytest.fixture
def small_disk(tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", tmp_path], capture_output=True).returncode:
        missing("Mounting a small disk needs root.")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.mark.parametrize(("is_freed", "saved"), [(True, [0, 1, 4, 5]), (False, [0, 1])])
def test_a_full_disk_is_one_warning_and_a_gap_with_its_reason(small_disk, capfd, is_freed, saved):
    recording = Recording(small_disk / "trial")

    def train(*steps):
        for step in steps:
            recording.step({"loss": 1.0, "w": weight(step)})
        recording.recorder.flush(upload=False)

    train(0, 1)
    with pytest.raises(OSError, match="No space"):
        (small_disk / "checkpoint").write_bytes(bytes(2 << 20))
    train(2, 3)
    if is_freed:
        (small_disk / "checkpoint").unlink()
    train(4, 5)
    recording.close()
    trial = create_trial(small_disk / "trial")
    assert (trial.status, list(trial.tensor("w").values()), trial.step_count()) == ("completed", saved, 6)
    assert {"No space left" in gap.reason for gap in trial.gaps} == {True}
    assert capfd.readouterr().err.count("tensortap:") == 1


def test_two_jobs_that_start_at_once_in_one_path_are_two_whole_attempts(s3_bucket):
    def job(loss):
        recording = Recording(s3_bucket)
        for _ in range(5):
            recording.step({"loss": loss})
        recording.close()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(job, (1.0, 2.0)))
    series = [create_trial(s3_bucket, attempt=attempt).tensor("loss").series()[1].tolist() for attempt in (0, 1)]
    assert sorted(series) == [[1.0] * 5, [2.0] * 5]
