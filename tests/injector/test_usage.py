import ctypes
import math
import mmap
import time
from collections import deque
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from tensortap.core.format.usage import MACHINE, USAGE
from tensortap.core.modes import ModeKeys
from tensortap.injector.recording import gpu, output, usage
from tensortap.trials import create_trial
from tensortap.trials.analysis.stored import usage_of
from tests.support.recording import NumpyOps, Recording

GIB = 1 << 30


def usage_in(folder):
    return create_trial(folder)._index.read(lambda view: view.usage("worker_0"))


def test_cpu_and_memory_are_those_that_the_system_reports_and_are_no_tensor_or_step(tmp_path):
    process, recording = psutil.Process(), Recording(tmp_path)
    before = sum(process.cpu_times()[:2])
    for _ in range(3):
        recording.step({"loss": 1.0})
    recording.recorder.flush(upload=False)
    ballast = np.frombuffer(mmap.mmap(-1, 100 << 20), np.uint8)  # malloc may hand out pages that are resident already
    ballast.fill(1)
    recording.close()
    resident, after = process.memory_info().rss, sum(process.cpu_times()[:2])
    del ballast

    used, trial = usage_in(tmp_path), create_trial(tmp_path)
    assert (used["step"][0], used["step"][-1]) == (0, 3)
    assert before <= used["cpu"][0] < used["cpu"][-1] <= after + 0.05
    assert used["memory"][-1] == pytest.approx(resident, abs=10 << 20)
    assert used["memory"][-1] - used["memory"][0] > 80 << 20
    assert used["peak_memory"][-1] >= used["memory"][-1] - (10 << 20)
    assert 0 < used["writing"][-1] < after - before + 0.05
    assert (trial.tensor_names(), trial.steps(), trial.has_tensor(USAGE.name)) == (["loss"], [0, 1, 2], False)


def test_overhead_adds_up_the_time_of_reading_and_of_waiting_for_the_disk(tmp_path, monkeypatch):
    write = output.write_tensors
    monkeypatch.setattr(output, "write_tensors", lambda *details: time.sleep(0.1) or write(*details))
    recording, began = Recording(tmp_path, queue_megabytes=1), time.perf_counter()
    for _ in range(4):
        recording.step({"w": np.ones(1 << 18, np.float32)})
        step = recording.recorder.begin(ModeKeys.TRAIN, NumpyOps())
        step.readings.seconds = 0.25
        recording.recorder.commit(step, NumpyOps())
    elapsed = time.perf_counter() - began
    recording.close()
    assert usage_in(tmp_path)["reading"][-1] == 1.0
    assert 0.2 < usage_in(tmp_path)["waiting"][-1] < elapsed


def test_a_year_has_few_records_and_they_keep_a_peak_of_memory(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: now, time=lambda: now, process_time=float, thread_time=float)
    monkeypatch.setattr(usage, "time", clock)
    monkeypatch.setattr(usage.machine, "read", lambda path: f"\nVmRSS: {9 if look == 15_001 else 1} kB\nVmHWM: 9 kB")
    monkeypatch.setattr(usage.machine, "starved_seconds", float)
    monkeypatch.setattr(gpu.Gpu, "read", lambda self: (math.nan,) * 3)
    rows, now = deque(), 0.0
    meter = usage.UsageMeter(usage.Overhead(), rows, 0.5)
    meter.start()
    for look in range(20_000):
        now += max(0.5, now / 1500)
        meter.sample(ModeKeys.TRAIN, look)
    table = np.array([row for column, row in rows if column is USAGE])
    assert now > 365 * 86400
    assert 1000 < len(table) < 3000
    assert sorted(table[:, 2 + USAGE.fields.index("memory")])[-2:] == [1024, 9 * 1024]


class Driver:
    """Three GPUs, of which the process computes on the last two. It has no call that would start CUDA."""

    def __init__(self, is_started=True, nvml_status=0):
        self.is_started, self.nvml_status = is_started, nvml_status

    def cuDeviceGetCount(self, count):
        count[0] = 3
        return 0 if self.is_started else 3

    def cuDeviceGet(self, device, number):
        device[0] = number

    def cuDevicePrimaryCtxGetState(self, device, flags, is_active):
        is_active[0] = device.value > 0

    def cuDeviceGetPCIBusId(self, address, size, device):
        address.value = b"0000:0%d:00.0" % device.value

    def nvmlInit_v2(self):
        return self.nvml_status

    def nvmlDeviceGetHandleByPciBusId_v2(self, address, handle):
        handle[0] = int(address[5:7]) + 100

    def nvmlDeviceGetMemoryInfo(self, handle, memory):
        used = {100: 70, 101: 30, 102: 20}[handle.value] * GIB
        memory[:] = 80 * GIB, 80 * GIB - used, used

    def nvmlDeviceGetUtilizationRates(self, handle, rates):
        rates[0] = handle.value - 60


@pytest.mark.parametrize(
    ("driver", "expected"),
    [(Driver(), [30 * GIB, 80 * GIB]), (Driver(is_started=False), [math.nan] * 2), (Driver(True, 9), [math.nan] * 2)],
)
def test_gpu_memory_is_that_of_the_fullest_gpu_in_use(tmp_path, monkeypatch, driver, expected):
    monkeypatch.setattr(ctypes, "CDLL", lambda *details: driver)
    recording = Recording(tmp_path)
    recording.step({"loss": 1.0})
    recording.close()
    np.testing.assert_array_equal([usage_in(tmp_path)[name][-1] for name in ("gpu_memory", "gpu_capacity")], expected)
    busy = usage_of(create_trial(tmp_path), "worker_0", MACHINE)["gpu_busy"][-1]
    np.testing.assert_array_equal(busy, 0.41 if expected[0] > 0 else math.nan)
    assert create_trial(tmp_path).gaps == []


def test_the_driver_is_not_loaded_for_a_script_that_has_not_loaded_it(monkeypatch):
    """A library that is on every Linux, and that Python does not load, stands in for it."""
    monkeypatch.setattr(gpu, "_CUDA", "libBrokenLocale.so.1")
    assert np.isnan(gpu.Gpu().read()).all()
    assert not [one for one in psutil.Process().memory_maps() if "libBrokenLocale" in one.path]
    ctypes.CDLL("libBrokenLocale.so.1")
    assert [one for one in psutil.Process().memory_maps() if "libBrokenLocale" in one.path]
