"""Jobs that stand still, and what is said while they do."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tensortap.trials import create_trial, diagnose
from tensortap.trials.rules import evaluate
from tensortap.trials.rules.builtin.hangs import hang
from tests.profiling.support import LOOP, eventually, marked, write

HANGS = {
    "a lock": ("import threading; lock = threading.Lock(); lock.acquire(); lock.acquire()", "It uses no CPU"),
    "a loop": ("while step: step += 1", "It keeps a core busy"),
}


@contextmanager
def running(forked, tmp_path, code):
    """Gives the script and the trial's path. The script is killed at the end, with its loaders."""
    script = write(tmp_path, code, f"{LOOP}os.setsid()\nopen({str(tmp_path / 'pid')!r}, 'w').write(str(os.getpid()))\n")
    config = {"LocalPath": str(tmp_path / "trial"), "HookParameters": {"hang_seconds": 1}}
    with ThreadPoolExecutor() as pool:
        ended = pool.submit(forked, script, config=config, code=-signal.SIGKILL)
        try:
            yield script, tmp_path / "trial"
        finally:
            os.killpg(int((tmp_path / "pid").read_text()), signal.SIGKILL)
        ended.result()


def hang_of(trial):
    return [finding for finding in evaluate(hang, create_trial(trial)).findings if finding.is_problem]


@pytest.mark.parametrize("kind", HANGS)
def test_a_hang_is_named_while_it_lasts(forked, tmp_path, kind):
    line, words = HANGS[kind]
    code = f"def extra(step):\n    if step == 9:\n        {line}  # here\ntrain(20, extra)"
    with running(forked, tmp_path, code) as (script, trial):
        (finding,) = eventually(lambda: [one for one in hang_of(trial) if marked(script) in one.where])
    assert finding.where == f"extra at {marked(script)}"
    assert words in finding.message


@pytest.mark.parametrize("index", [0, 200], ids=["before the first step", "later"])
def test_a_hang_in_a_loaders_process_is_named_there(forked, tmp_path, index):
    code = f"""
        class Rows(torch.utils.data.TensorDataset):
            def __getitem__(self, index):
                if index == {index}:
                    os.read(os.pipe()[0], 1)  # here
                return super().__getitem__(index)
        train(100, batches=DataLoader(Rows(X, Y), 32, num_workers=1))
    """
    with running(forked, tmp_path, code) as (script, trial):
        (finding,) = eventually(lambda: hang_of(trial))
    assert finding.where == f"__getitem__ at {marked(script)}"


def test_long_work_is_no_hang(forked, tmp_path):
    code = """
        import http.server, threading, urllib.request
        def wait_for_the_test():
            while not os.path.exists(flag):
                time.sleep(0.05)
            os.remove(flag)
        class State:
            def __reduce__(self):
                return wait_for_the_test() or (dict, ())
        class Dribble(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                self.wfile.write(b"HTTP/1.0 200 OK\\r\\n\\r\\n")
                while not os.path.exists(flag):
                    self.wfile.write(b"x")
                    time.sleep(0.05)
                os.remove(flag)
        def evaluate():
            wait_for_the_test()
        def fetch():
            server = http.server.HTTPServer(("127.0.0.1", 0), Dribble)
            threading.Thread(target=server.handle_request).start()
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{server.server_port}").read()
        flag = os.path.join(os.path.dirname(__file__), "go on")
        work = {5: evaluate, 10: lambda: torch.save(State(), "state.pt"), 15: fetch, 20: evaluate}
        train(30, lambda step: work.get(step, int)())
    """
    with running(forked, tmp_path, code) as (_, trial):
        for step in (5, 10, 15):
            eventually(lambda step=step: [one for one in create_trial(trial).events("stall") if one["step"] == step])
            assert hang_of(trial) == []
            (tmp_path / "go on").touch()


def test_the_script_gets_faulthandler_as_without_us_and_its_forks_can_exit(forked, tmp_path):
    code = """
        import faulthandler, threading
        train(3)
        print(faulthandler.is_enabled(), flush=True)
        if not (child := os.fork()):
            sys.exit()
        os.waitpid(child, 0)
        faulthandler.enable()
        faulthandler.dump_traceback_later(0.5)
        time.sleep(1)
        os.abort()
    """
    run = forked(write(tmp_path, code), config={"HookParameters": {"hang_seconds": 2}}, code=-signal.SIGABRT)
    assert run.stdout == "False\n"
    assert "Timeout (" in run.stderr
    assert "Fatal Python error: Aborted" in run.stderr


def test_a_pause_that_ends_is_only_a_note(forked, tmp_path):
    script = write(tmp_path, "def extra(step):\n    time.sleep(3 * (step == 9))  # here\ntrain(20, extra)")
    run = forked(script, config={"HookParameters": {"hang_seconds": 1}})
    (note,) = (one for one in diagnose(run.trial).findings if one.rule == "hang")
    assert (note.severity, note.step, note.where) == ("note", 9, f"extra at {marked(script)}")
    assert not list((run.folder / "trial/index").glob("*stacks*"))


def test_a_sigterm_that_arrives_while_the_trial_is_being_closed_loses_nothing(forked, tmp_path):
    code = """
        import signal
        from tensortap.injector import session
        train(5)
        session.running().current.before_close.append(lambda: signal.raise_signal(signal.SIGTERM))
    """
    trial = forked(write(tmp_path, code), config={}, code=-signal.SIGTERM).trial
    assert (trial.step_count(), trial.gaps) == (5, [])
