"""Records into each of the given paths from a process of its own, and kills each at a random moment.

It prints, for each path, the last step that had been taken five seconds before the kill.
"""

import json
import os
import random
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import RawValue

from tensortap.core.format.keys import INDEX
from tensortap.core.stores import open_store
from tensortap.injector.recording import writer
from tests.support import wait_for
from tests.support.recording import Recording, weight

MOST_MISSING_SECONDS = 5


def train(path, taken, busy):
    """A busy one flushes and merges all the time, so that kills fall in the middle of those."""
    if busy:
        writer.FLUSH_SECONDS = writer._DRAIN_SECONDS = 0.02
    recording = Recording(path)
    for step in range(100_000):
        recording.step({"loss": float(step), "w": weight(step)})
        taken.value = step
        time.sleep(0.03 if busy else 0.25)


def kill(path, pid, taken, seconds):
    try:
        store = open_store(path)
        wait_for(lambda: store.list(INDEX), f"the first object in {path}")
        time.sleep(max(0, seconds - MOST_MISSING_SECONDS))
        due = taken.value if seconds > MOST_MISSING_SECONDS else -1
        time.sleep(min(seconds, MOST_MISSING_SECONDS))
        return due
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def main(paths):
    rng, victims = random.Random(0), []
    for number, path in enumerate(paths):
        taken, busy = RawValue("q", -1), number % 4 == 0 and "://" not in path
        if not (pid := os.fork()):
            train(path, taken, busy)
            os._exit(1)
        victims.append((path, pid, taken, rng.uniform(0, 2 if busy else 10)))
    with ThreadPoolExecutor(len(victims)) as pool:
        print(json.dumps(list(pool.map(lambda victim: kill(*victim), victims))))


if __name__ == "__main__":
    main(sys.argv[1:])
