"""The memory in use on the process's NVIDIA GPUs, and their load, from the driver, whichever framework computes there.

Nothing here starts CUDA or waits for a kernel. The driver's library is asked only if the script has loaded it, and
until the script has also initialised it, it answers with an error.
"""

from __future__ import annotations

import ctypes
import math
import os

_CUDA = "libcuda.so.1"
_NVML = "libnvidia-ml.so.1"
_UNKNOWN = math.nan, math.nan, math.nan


class Gpu:
    def __init__(self) -> None:
        self._cuda: ctypes.CDLL | None = None
        self._nvml: ctypes.CDLL | None = None
        self._has_failed = False

    def read(self) -> tuple[float, float, float]:
        """Of the fullest GPU that this process computes on: the bytes that anyone uses, its size and its load."""
        if self._has_failed:
            return _UNKNOWN
        try:
            return max(map(self._memory_of, self._devices_in_use()), default=_UNKNOWN)
        except (OSError, AttributeError):
            self._has_failed = True
            return _UNKNOWN

    def _devices_in_use(self) -> list[bytes]:
        """Finds the GPUs in use by their PCI address, since CUDA and NVML number them differently."""
        try:
            cuda = self._cuda = self._cuda or ctypes.CDLL(_CUDA, os.RTLD_NOLOAD)
        except OSError:
            return []
        count, device, flags, is_active = (ctypes.c_int() for _ in range(4))
        address = ctypes.create_string_buffer(32)
        found = []
        for number in range(0 if cuda.cuDeviceGetCount(ctypes.pointer(count)) else count.value):
            _check(cuda.cuDeviceGet(ctypes.pointer(device), number))
            _check(cuda.cuDevicePrimaryCtxGetState(device, ctypes.pointer(flags), ctypes.pointer(is_active)))
            if is_active.value:
                _check(cuda.cuDeviceGetPCIBusId(address, len(address), device))
                found.append(address.value)
        return found

    def _memory_of(self, address: bytes) -> tuple[float, float, float]:
        if self._nvml is None:
            self._nvml = ctypes.CDLL(_NVML)
            _check(self._nvml.nvmlInit_v2())
        handle = ctypes.c_void_p()
        memory = (ctypes.c_ulonglong * 3)()
        _check(self._nvml.nvmlDeviceGetHandleByPciBusId_v2(address, ctypes.pointer(handle)))
        _check(self._nvml.nvmlDeviceGetMemoryInfo(handle, memory))
        total, _, used = memory
        rates = (ctypes.c_uint * 2)()
        is_unknown = self._nvml.nvmlDeviceGetUtilizationRates(handle, rates)  # as on a part of a GPU
        return float(used), float(total), math.nan if is_unknown else rates[0] / 100


def _check(status: int) -> None:
    if status:
        raise OSError(f"The GPU's driver answered with error {status}.")
