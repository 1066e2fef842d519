"""Reading the stacks of other threads. It has a process of its own, since libraries install audit hooks."""

import subprocess
import sys

SCRIPT = """
import sys, threading, weakref
from tensortap.injector.profiling.sampler import Sampler
class Tensor:
    pass
def step():
    tensor = Tensor()
    for _ in range(200):
        pass
    return weakref.ref(tensor)
def sample(training):
    sampler = Sampler()
    while True:
        seen.update(frame.function for frame in sampler.sample(training)[0].frames)
seen, kept = set(), []
sys.setswitchinterval(1e-6)
threading.Thread(target=sample, args=[threading.get_ident()], daemon=True).start()
while len(kept) < 50_000 or "step" not in seen:
    kept.append(step()() is not None)
print(sum(kept))
"""


def test_sampling_never_keeps_a_variable_past_its_functions_return():
    assert subprocess.check_output([sys.executable, "-c", SCRIPT], timeout=60) == b"0\n"


def test_threads_may_start_while_an_audit_hook_runs():
    script = """
import _thread, sys, time
from tensortap.injector.profiling.frames import innermost_codes
def start_a_thread(event, _):
    if event == "sys._current_frames":
        _thread.start_new_thread(lambda: time.sleep(60), ())
        time.sleep(0.2)
sys.addaudithook(start_a_thread)
print(innermost_codes()[_thread.get_ident()].co_name)
"""
    assert subprocess.check_output([sys.executable, "-c", script], timeout=60) == b"innermost_codes\n"
