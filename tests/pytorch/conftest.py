import subprocess
import sys

import pytest

from tests.pytorch.running import SCRIPTS, Runner, environment


@pytest.fixture(scope="session")
def fork_server():
    command = [sys.executable, SCRIPTS / "fork_server.py"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment()
    ) as server:
        yield server


@pytest.fixture
def forked(fork_server, tmp_path):
    """Runs scripts in a process that had imported PyTorch before injection started."""
    return Runner(tmp_path, fork_server)


@pytest.fixture
def fresh(tmp_path):
    """Runs scripts in a new interpreter."""
    return Runner(tmp_path)
