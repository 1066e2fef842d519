"""Runs scripts in the environment that has XGBoost and LightGBM."""

import json
import os
import pickle
import subprocess
from pathlib import Path

from tests.support.offline import SOURCE, program

SCRIPTS = Path(__file__).with_name("scripts")


def run(script, folder, config=None, *arguments):
    """With a config, the script is recorded to `folder`/trial."""
    variables = {"PYTHONPATH": SOURCE, "OMP_NUM_THREADS": "1", "PYTHONHASHSEED": "0"}
    if config is not None:
        (folder / "config.json").write_text(json.dumps({"LocalPath": "trial", **config}))
        variables["TENSORTAP_CONFIG"] = str(folder / "config.json")
    command = [program("boosting"), script, *arguments]
    return subprocess.run(command, cwd=folder, env={**os.environ, **variables}, capture_output=True, text=True)


def seen_in(done):
    """What the script has put in seen.pickle."""
    return pickle.loads((done.folder / "seen.pickle").read_bytes())
