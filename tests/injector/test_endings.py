"""A recorded process ends as it would without us, and its trial says how."""

import os
import subprocess
import sys

import pytest

from tensortap.trials import create_trial

#: `record` does what importing a framework and taking a first step do, without the seconds that those take.
START = """
import argparse, os, signal, sys, threading, traceback
from signal import SIGTERM, getsignal
from sys import exit as leave

def load():
    if "TENSORTAP_CONFIG" in os.environ:
        from tensortap.injector import origin, session
        return session.injected(origin.Origin.of_this_process())

def record():
    if session:
        session.recorder()

session = load()
record()
"""
CHAINING = """
def handle(number, frame):
    print("saved")
    if callable(earlier):
        return earlier(number, frame)
    signal.signal(SIGTERM, earlier)
    signal.raise_signal(SIGTERM)
earlier = signal.signal(SIGTERM, handle)
print(earlier, getsignal(SIGTERM) is handle, flush=True)
signal.raise_signal(SIGTERM)
print("still alive")
"""
ENDINGS = {
    "raise SystemExit(3)": "failed",
    "raise SystemExit('a message')": "failed",
    "raise SystemExit(0)": "completed",
    "raise SystemExit": "completed",
    "exit(3)": "failed",
    "leave(3)": "failed",
    "sys.exit(record() or 3)": "failed",
    "class Done(SystemExit): pass\nraise Done(3)": "failed",
    "argparse.ArgumentParser().parse_args(['-x'])": "failed",
    "try: sys.exit(1)\nexcept SystemExit as error: print(error.code)": "completed",
    "try: sys.exit(1)\nexcept SystemExit as error: error.code = 0; raise": "completed",
    "try: sys.exit(1)\nfinally: 1 / 0": "failed",
    "threading.Thread(target=sys.exit, args=(1,)).start()": "completed",
    "import atexit; atexit.register(lambda: print(SystemExit(1).code))": "completed",
    "print(getsignal(SIGTERM), getsignal(SIGTERM) is signal.SIG_DFL)": "completed",
    "signal.signal(SIGTERM, signal.SIG_IGN); signal.raise_signal(SIGTERM)": "completed",
    "signal.signal(SIGTERM, lambda *_: sys.exit()); signal.raise_signal(SIGTERM)": "stopped",
    "signal.signal(SIGTERM, lambda *_: 1 / 0); signal.raise_signal(SIGTERM)": "stopped",
    CHAINING: "stopped",
}


@pytest.mark.parametrize("ending", ENDINGS, ids=lambda ending: ending.strip().partition("\n")[0] + ending[-8:])
def test_the_status_is_true_and_the_script_ends_as_without_us(tmp_path, ending):
    (tmp_path / "train.py").write_text(START + ending)
    (tmp_path / "config.json").write_text('{"LocalPath": "trial"}')

    def run(**variables):
        options = {"cwd": tmp_path, "env": {**os.environ, **variables}, "capture_output": True, "text": True}
        result = subprocess.run([sys.executable, "train.py"], timeout=100, **options)
        lines = [line for line in result.stderr.splitlines() if not line.startswith("tensortap: Nothing captured")]
        return result.returncode, result.stdout, lines

    assert run(TENSORTAP_CONFIG="config.json") == run()
    assert create_trial(tmp_path / "trial").status == ENDINGS[ending]
