"""`tensortap run`, with scripts that need no framework."""

from __future__ import annotations

import json
import os
import pty
import select
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tensortap.trials import create_trial
from tests.support import wait_for
from tests.support.cli import TENSORTAP, tensortap, write_script
from tests.support.jobs import PATIENT, leftovers

pytestmark = pytest.mark.usefixtures("workspace")

COUNTS_INTERRUPTS = """
    import signal, time
    seen = []
    signal.signal(signal.SIGINT, lambda *_: seen.append(1))
    print("ready", flush=True)
    while not seen:
        time.sleep(0.01)
    time.sleep(0.7)
    print("interrupts:", len(seen))
"""


@pytest.fixture
def run(image_or_none: str | None) -> list[str]:
    return ["run", *(["--image", image_or_none] if image_or_none else [])]


def started(*arguments: str) -> subprocess.Popen[str]:
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    process = subprocess.Popen([TENSORTAP, *arguments], **options)
    assert process.stdout.readline() == "ready\n"
    return process


def test_streams_flags_and_exit_code_pass_through(run, workspace) -> None:
    write_script(
        "train.py",
        """
        import json, sys
        sys.stdout.buffer.write(sys.stdin.buffer.read())
        json.dump(sys.argv, open("argv.json", "w"))
        sys.exit(3)
        """,
    )
    data, arguments = bytes(range(256)) * 2000, ["--config", "x", "--out", "--help", "--", "$HOME *", ""]
    result = tensortap(*run, "train.py", *arguments, code=3, input=data, text=False)
    assert result.stdout == data
    assert json.loads(Path("argv.json").read_text()) == ["train.py", *arguments]
    assert b"Nothing captured" in result.stderr
    (folder,) = Path("trials-out").iterdir()
    assert create_trial(str(folder)).status == "failed"
    assert "code 3" in create_trial(str(folder)).status_reason
    assert leftovers(workspace) == []


def test_any_command_can_be_run_and_its_children_are_injected(run) -> None:
    write_script("train.py", "import sys; print('tensortap.injector.startup' in sys.modules)")
    assert tensortap(*run, "--out", "a b", "--", "python", "train.py").stdout == "True\n"
    assert tensortap(*run, "--out", "a b", "--", "sh", "-c", "echo $0", "it's").stdout == "it's\n"
    assert create_trial("a b").status == "completed"


def test_a_trial_on_s3_is_uploaded_by_the_supervisor(run, workspace, s3_bucket) -> None:
    Path("config.json").write_text(json.dumps({"S3OutputPath": f"{s3_bucket}/run"}))
    write_script("train.py", "import os; print(open(os.environ['TENSORTAP_CONFIG']).read())")
    given = json.loads(tensortap(*run, "--config", "config.json", "train.py").stdout)
    assert "S3OutputPath" not in given
    assert os.path.isabs(given["LocalPath"])
    assert create_trial(f"{s3_bucket}/run").status == "completed"
    assert leftovers(workspace) == []


def test_a_bucket_that_cannot_be_reached_stops_the_run_from_starting(run, workspace) -> None:
    refused = tensortap(*run, "--out", "s3://bucket/run", write_script("train.py", "print('ran')"), code=2)
    assert "Cannot write s3://bucket/run" in refused.stderr
    assert refused.stdout == ""
    assert leftovers(workspace) == []


def test_sigterm_reaches_the_scripts_handler(run) -> None:
    with started(*run, "--out", "trial", write_script("train.py", PATIENT)) as process:
        process.terminate()
        assert process.communicate(timeout=60)[0] == "handled\n"
    assert (process.returncode, create_trial("trial").status) == (0, "stopped")


def test_a_signal_to_the_whole_group_arrives_once(run) -> None:
    with started(*run, write_script("train.py", COUNTS_INTERRUPTS)) as process:
        os.killpg(process.pid, signal.SIGINT)
        assert process.communicate(timeout=60)[0] == "interrupts: 1\n"


def test_in_a_terminal_the_script_has_the_keyboard() -> None:
    write_script("train.py", "\n    print('typed', input().upper())" + COUNTS_INTERRUPTS)
    ours, theirs = pty.openpty()
    take_terminal = "import os, sys; os.close(os.open(os.ttyname(0), os.O_RDWR)); os.execv(sys.argv[1], sys.argv[1:])"
    command = [sys.executable, "-c", take_terminal, TENSORTAP, "run", "--out", "trial", "train.py"]
    screen = bytearray()

    def shows(text: bytes) -> bool:
        screen.extend(os.read(ours, 4096) if select.select([ours], [], [], 0)[0] else b"")
        return text in screen

    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, start_new_session=True) as process:
        os.write(ours, b"hello\n")
        wait_for(lambda: shows(b"ready"), "the script")
        os.write(ours, b"\x03")
        wait_for(lambda: shows(b"See the trial"), "the end")
        process.wait(60)
    os.close(ours)
    os.close(theirs)
    assert b"typed HELLO" in screen
    assert b"interrupts: 1" in screen
    assert create_trial("trial").status == "stopped"


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux can end a process with its parent.")
def test_killing_the_launcher_kills_the_script() -> None:
    with started("run", write_script("train.py", PATIENT)) as process:
        (script,) = psutil.Process(process.pid).children()
        process.kill()
        assert process.communicate(timeout=60)[0] == ""  # the pipe closes when the script has gone too
    wait_for(lambda: not script.is_running() or script.status() == psutil.STATUS_ZOMBIE, "the script to end")


def test_a_script_ended_by_a_signal_exits_as_in_a_shell(run) -> None:
    result = tensortap(*run, write_script("train.py", "import os; os.kill(os.getpid(), 9)"), code=137)
    assert "train.py was killed by SIGKILL" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trian.py"], "Did you mean 'train.py'?"),
        (["--", "no-such-launcher"], "neither a script nor a program"),
        (["--config", "absent.json", "train.py"], "absent.json: cannot read"),
        (["--config", "bad.json", "train.py"], "bad.json: HookParameters.save_intervl"),
        (["--out", "train.py", "train.py"], "Cannot write"),
    ],
)
def test_bad_usage_starts_nothing(arguments, message) -> None:
    write_script("train.py", "print('ran')")
    write_script("bad.json", '{"HookParameters": {"save_intervl": 1}}')
    result = tensortap("run", *arguments, code=2)
    assert message in result.stderr
    assert result.stdout == ""
    assert sorted(os.listdir()) == ["bad.json", "train.py"]


def test_python_m_tensortap_is_the_command(tmp_path):
    command = [sys.executable, "-m", "tensortap", "run", "--out", tmp_path / "trial", "--", "sh", "-c", "exit 3"]
    assert subprocess.run(command, check=False).returncode == 3
    assert create_trial(tmp_path / "trial").status == "failed"
