import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.once import once


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A folder with the trials `healthy`, `dead` and `nan` of train.py, and what the script saw in each."""

    def train(folder):
        for case in ("healthy", "dead", "nan"):
            config = folder / "config.json"
            config.write_text(json.dumps({"LocalPath": case, "HookParameters": {"reductions": "histogram"}}))
            command = [sys.executable, Path(__file__).with_name("train.py"), case]
            variables = {**os.environ, "TENSORTAP_CONFIG": str(config), "OMP_NUM_THREADS": "1"}
            if (
                result := subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
            ).returncode:
                break
        return result

    return once(tmp_path_factory, "reported", train).folder
