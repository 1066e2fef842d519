"""What Linux tells of this process and its machine. Elsewhere the numbers are NaN."""

from __future__ import annotations

import math
import mmap
import os
import re
from collections.abc import Iterator
from pathlib import Path

_TICKS_PER_SECOND = 100
#: By the version of cgroups: where they are mounted, the limit's file, and the fields that cannot be reclaimed.
_CGROUPS = {
    "": ("/sys/fs/cgroup", "memory.max", ("anon", "shmem")),
    "memory": ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
}


def read(path: str | Path) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(1 << 14).decode(errors="replace")
    except OSError:
        return ""


def field(text: str, name: str) -> float:
    """The number after a name that begins a line."""
    found = re.search(rf"^{name}:?\s+(\d+)", text, re.MULTILINE)
    return float(found[1]) if found else math.nan


def _word(text: str, index: int) -> float:
    words = text.split(None, index + 1)
    return float(words[index]) if len(words) > index and words[index].isdecimal() else math.nan


def resident_bytes() -> float:
    return _word(read("/proc/self/statm"), 1) * mmap.PAGESIZE


def private_bytes() -> float:
    """The memory that this process has written to, and so shares with no parent."""
    return 1024 * field(read("/proc/self/smaps_rollup"), "Private_Dirty")


def free_bytes() -> float:
    """How much more this process can take, by the machine's memory, its cgroups' limits and `ulimit -v`."""
    machine = 1024 * field(read("/proc/meminfo"), "MemAvailable")
    addresses = field(read("/proc/self/limits"), "Max address space")
    addresses -= 1024 * field(read("/proc/self/status"), "VmSize")
    return min((room for room in (machine, addresses, *_room_in_cgroups()) if not math.isnan(room)), default=math.nan)


def _room_in_cgroups() -> Iterator[float]:
    for controller, path in re.findall(r"^\d+:(|memory):/(.*)", read("/proc/self/cgroup"), re.MULTILINE):
        root, limit, used = _CGROUPS[controller]
        for group in (Path(path), *Path(path).parents):
            statistics = read(Path(root, group, "memory.stat"))
            yield _word(read(Path(root, group, limit)), 0) - sum(field(statistics, name) for name in used)


def kills_for_memory() -> float:
    """How many processes the kernel has killed for lack of memory since it started."""
    return field(read("/proc/vmstat"), "oom_kill")


def starved_seconds() -> float:
    """How long this process's threads have waited for a free core, added up."""
    waits = [_word(read(folder / "schedstat"), 1) for folder in Path("/proc/self/task").glob("*")]
    return sum(wait for wait in waits if not math.isnan(wait)) / 1e9 if waits else math.nan


def wakeups(pid: int, thread: int) -> float:
    """How often a thread has been given a core. `thread` is its native id."""
    return _word(read(f"/proc/{pid}/task/{thread}/schedstat"), 2)


def cpu_seconds() -> tuple[float, float, float]:
    """The seconds of all cores so far: in all, busy, and idle while waiting for a disk."""
    ticks = [float(word) for word in read("/proc/stat").partition("\n")[0].split()[1:9]] or [math.nan] * 8
    total, idle, waiting = (one / _TICKS_PER_SECOND for one in (sum(ticks), ticks[3], ticks[4]))
    return total, total - idle - waiting, waiting


def work_of_family() -> tuple[float, float]:
    """The CPU seconds of this process and its descendants so far, and the bytes that they have read and written."""
    children: dict[int, list[tuple[int, float]]] = {}
    for folder in Path("/proc").glob("[0-9]*"):
        if words := read(folder / "stat").rpartition(")")[2].split():
            seconds = sum(map(float, words[11:15])) / _TICKS_PER_SECOND
            children.setdefault(int(words[1]), []).append((int(folder.name), seconds))
    family = [(os.getpid(), sum(os.times()[:4]))]
    for pid, _ in family:
        family += children.pop(pid, [])
    counters = [read(f"/proc/{pid}/io") for pid, _ in family]
    moved = sum(field(text, "rchar") + field(text, "wchar") for text in counters if text)
    return sum(seconds for _, seconds in family), moved


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
