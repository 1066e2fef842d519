"""One real job, watched at once on S3, in its folder and on a terminal."""

import fcntl
import json
import os
import pty
import re
import signal
import struct
import subprocess
import termios
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

from tensortap.trials import create_trial
from tests.support import wait_for
from tests.support.cli import TENSORTAP

HIDE_CURSOR, SHOW_CURSOR = "\x1b[?25l", "\x1b[?25h"


class Watch:
    def __init__(self, stack, path, on_terminal=False):
        self._data, (ours, theirs) = b"", pty.openpty() if on_terminal else os.pipe()
        if on_terminal:
            fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
        command = [TENSORTAP, "watch", path, "--interval", "0.3"]
        self.process = started(stack, command, stdout=theirs, stderr=theirs, env={**os.environ, "TERM": "xterm"})
        os.close(theirs)
        self._reader = threading.Thread(target=self._read, args=(ours,), daemon=True)
        self._reader.start()

    def _read(self, descriptor):
        with suppress(OSError):  # how a terminal says that it has closed
            while data := os.read(descriptor, 4096):
                self._data += data
        os.close(descriptor)

    @property
    def raw(self):
        return self._data.decode(errors="replace")

    @property
    def text(self):
        return re.sub(r"\x1b\[[0-9;?]*\w", "", self.raw)

    def expect(self, pattern):
        return wait_for(lambda: re.search(pattern, self.text), f"{pattern!r} from watch")

    def wait(self):
        code = self.process.wait(60)
        self._reader.join(60)
        return code


def started(stack, command, **options):
    process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.DEVNULL, **options))
    stack.callback(process.kill)
    return process


def test_a_job_is_followed_from_before_its_start_to_its_verdict(workspace, s3_bucket):
    Path("config.json").write_text(json.dumps({"LocalPath": "spool", "S3OutputPath": f"{s3_bucket}/run"}))
    with ExitStack() as stack:
        piped, terminal = Watch(stack, f"{s3_bucket}/run"), Watch(stack, "spool", on_terminal=True)
        interrupted = Watch(stack, "spool", on_terminal=True)
        for watch in (piped, terminal):
            watch.expect("Waiting up to 600 s")
        job = started(stack, [TENSORTAP, "run", "--config", "config.json", Path(__file__).with_name("job.py")])

        loss = piped.expect(r"running: step 59 \([\d.]+ steps/s\), loss ([\d.]+) falling, lr 0.01\n")[1]
        assert loss == f"{create_trial('spool').tensor('MSELoss_output_0').value(59):.4g}"
        terminal.expect(rf"status +running\s+step +59 .*\s+loss +{loss} falling +█.*▁")
        interrupted.expect("step +59")
        interrupted.process.send_signal(signal.SIGINT)
        assert interrupted.wait() == 130
        assert interrupted.raw.endswith(f"{SHOW_CURSOR}tensortap: Stopped watching. The job is not affected.\r\n")

        Path("second").touch()
        for watch in (piped, terminal):
            watch.expect(r"ERROR \w+ at step 70")
        assert job.poll() is None
        Path("third").touch()
        for watch in (piped, terminal):
            assert watch.wait() == 1
            live, verdict = watch.text.split("The job completed.")
            assert len(re.findall(r"ERROR \w+ at step 70", live)) == 1
            assert re.search(r"ERROR \w+ at step 70.*1 problem found by \d+ rules", verdict, re.DOTALL)
        assert job.wait(60) == 0
    assert "\x1b" not in piped.raw
    assert terminal.raw.rfind(HIDE_CURSOR) < terminal.raw.find(SHOW_CURSOR) < terminal.raw.find("Waiting")
