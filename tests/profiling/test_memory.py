"""Leaks, warm-ups, and memory that really runs out."""

import os
import re
import sys
from pathlib import Path

import pytest

from tensortap.trials import diagnose
from tests.profiling.support import marked, problems, write
from tests.support import missing
from tests.support.cli import tensortap

LEAKS = {
    "kept": """
        kept = []
        def extra(step):
            kept.append(model(X.repeat(4, 1)).mean())  # here
    """,
    "meter.total": """
        class Meter:
            def __init__(self):
                self.total = 0
            def add(self, value):
                self.total += value  # here
        meter = Meter()
        def extra(step):
            meter.add(model(X.repeat(4, 1)).mean())
    """,
    "logs['maps']": """
        logs = {"steps": [], "maps": []}
        def extra(step):
            logs["steps"].append(step)
            logs["maps"].append(torch.ones(3 << 18).numpy()[:1])  # here
    """,
    "lookup": """
        import functools
        @functools.cache  # here
        def lookup(step):
            return torch.ones(3 << 18)
        extra = lookup
    """,
}


@pytest.mark.parametrize("holder", LEAKS)
def test_a_leak_is_named_with_its_line_and_its_rate(forked, tmp_path, holder):
    loop = """
        import psutil
        sizes = []
        train(48, lambda step: [extra(step), sizes.append(psutil.Process().memory_info().rss)])
        print((sizes[47] - sizes[10]) / 37e6)
    """
    script = write(tmp_path, LEAKS[holder] + loop)
    run = forked(script, config={})
    finding = problems(run.trial)["memory_leak"]
    assert finding.where.endswith(marked(script))
    assert f"kept alive by {holder} (" in finding.message
    rate = float(re.match(r"Memory grows by ([\d.]+) MB a step", finding.message)[1])
    assert rate == pytest.approx(float(run.stdout), rel=0.1)
    assert re.search(r"runs out in [\d,]+ more steps", finding.message)
    assert ("autograd graphs" in finding.message) == ("model(" in LEAKS[holder])


@pytest.mark.parametrize(
    "code",
    [
        "kept = {}\ntrain(64, lambda step: kept.setdefault(step % 32, torch.ones(1 << 20)))",
        "from collections import deque\nkept = deque(maxlen=80)\ntrain(48, lambda _: kept.append(torch.ones(1 << 20)))",
    ],
    ids=["fills", "is bounded"],
)
def test_a_cache_is_no_leak(forked, tmp_path, code):
    trial = forked(write(tmp_path, code), config={}).trial
    assert any(holder["grows"] for event in trial.events("memory") for holder in event["holders"])
    assert problems(trial) == {}


def test_the_search_keeps_nothing_alive_and_runs_none_of_the_scripts_code(forked, tmp_path):
    code = """
        import gc, weakref
        gc.disable()
        class Spy(list):
            def __getattribute__(self, name):
                return list.append.__get__(self) if name == "append" else print(name)
            __len__ = __iter__ = __reversed__ = __hash__ = __eq__ = __repr__ = lambda *_: print("called")
        def main():
            kept, passing = Spy(), torch.ones(3)
            gone = weakref.ref(passing)
            train(24, lambda step: kept.append(torch.ones(1 << 20)))
            del passing
            print(gone())
        main()
    """
    run = forked(write(tmp_path, code), config={})
    assert (run.stdout, run.trial.events("memory")[-1]["holders"][0]["name"]) == ("None\n", "kept")


def test_an_allocation_that_fails_says_what_held_the_memory(forked, tmp_path):
    code = """
        import resource
        train(2)
        size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + (600 << 20),) * 2)
        kept = []
        train(1000, lambda step: kept.append(torch.ones(6 << 20)))  # here
    """
    script = write(tmp_path, code)
    first = diagnose(forked(script, config={}, code=1).trial).findings[0]
    assert (first.rule, first.where.split()[-1]) == ("out_of_memory", marked(script))
    assert "held by kept (" in first.message


@pytest.fixture
def memory_limit():
    """The file by which a process joins a cgroup of 700 MB, inside this process's own."""
    groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    first_version = "memory" in groups
    group = Path("/sys/fs/cgroup" + (f"/memory{groups['memory']}" if first_version else ""), f"tensortap-{os.getpid()}")
    if not os.access(group.parent, os.W_OK):
        missing("A memory limit needs root and cgroups.")
    group.mkdir()
    try:
        (group / ("memory.limit_in_bytes" if first_version else "memory.max")).write_text(str(700 << 20))
        yield group / "cgroup.procs"
    finally:
        group.rmdir()


def test_a_kill_by_the_kernel_says_what_held_the_memory(tmp_path, memory_limit):
    script = write(tmp_path, "kept = []\ntrain(400, lambda step: kept.append(torch.ones(2 << 20)))  # here")
    limited = f'echo $$ > {memory_limit}; exec {sys.executable} "$0"'
    run = tensortap("run", "--out", tmp_path / "trial", "--", "sh", "-c", limited, script, code=137)
    assert "which the kernel sent for lack of memory" in run.stderr
    first = diagnose(tmp_path / "trial").findings[0]
    assert (first.rule, first.where.split()[-1]) == ("out_of_memory", marked(script))
    assert int(re.search(r"runs out in (\d+) more steps", first.to_json()["message"])[1]) < 40
