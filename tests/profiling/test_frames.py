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
