"""A device that runs behind its host, as a GPU does. Its events tell its own time, and only once it has got there."""

import pytest

from tensortap.injector.profiling import clock, steps
from tensortap.injector.profiling.framework import Framework
from tensortap.injector.profiling.loaders import Loaders
from tensortap.trials import create_trial
from tensortap.trials.profile.summary import profile
from tests.support.recording import Recording


class Device(Framework):
    def __init__(self):
        self.now = self.free_at = 0.0

    def is_on_device(self):
        return True

    def launch(self, seconds):
        self.now += 0.001
        self.free_at = max(self.free_at, self.now) + seconds

    def device_event(self):
        return Event(self)


class Event:
    def __init__(self, device):
        self.device, self.time = device, max(device.now, device.free_at)

    def query(self):
        return self.time <= self.device.now

    def elapsed_time(self, end):
        assert end.query(), "This would wait for the device."
        return 1000 * (end.time - self.time)


@pytest.mark.parametrize(("loading", "exposed"), [(0.05, 0), (0.2, 0.2 - 0.1)])
def test_loading_counts_only_where_the_device_waits_for_it(tmp_path, monkeypatch, loading, exposed):
    device, recording = Device(), Recording(tmp_path)
    monkeypatch.setattr(clock, "perf_counter", lambda: device.now)
    timer = clock.Clock()
    ends = steps.StepEnds(recording.recorder, timer, Loaders())
    for _ in range(40):
        for phase, seconds in ((clock.FORWARD, 0.03), (clock.BACKWARD, 0.06), (clock.UPDATE, 0.01)):
            timer.switch(phase)
            device.launch(seconds)
        timer.switch(clock.DATA)
        device.now += loading
        timer.switch(clock.SCRIPT)
        device.now = max(device.now, device.free_at)  # loss.item()
        recording.step({"loss": 1.0})
        ends.end(device)
    ends.finish()
    recording.close()
    (worker,) = profile(create_trial(tmp_path)).workers
    seconds = {phase: one["step_seconds"] for phase, one in worker["phases"].items()}
    expected = {"forward": 0.03, "backward": 0.06, "update": 0.01, "data": exposed, "script": 0}
    assert worker["clock"] == "device"
    assert {phase: seconds.get(phase, 0) for phase in expected} == pytest.approx(expected, abs=0.003)
