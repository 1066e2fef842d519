from pathlib import Path

import pytest

from tests.support.offline import program, run_offline
from tests.support.once import once

SCRIPTS = Path(__file__).with_name("scripts")
#: No usage reports, no log line held back, and patience with a busy machine.
SETTINGS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_DEDUP_LOGS": "0", "RAY_raylet_start_wait_time_s": "120"}


@pytest.fixture
def on_ray(tmp_path_factory):
    """Runs a program of Ray's own environment, once and with no network."""

    def run(name, first, *arguments, s3=False):
        command = program("ray", first), *arguments
        return once(tmp_path_factory, f"ray-{name}", lambda cwd: run_offline(*command, cwd=cwd, s3=s3, **SETTINGS))

    return run
