"""Starts a cluster that knows nothing of tensortap, and runs two scripts on it under `tensortap run`."""

import os
import subprocess
import sys
from pathlib import Path

import ray

os.environ["RAY_ADDRESS"] = ray.init(num_cpus=2, include_dashboard=False).address_info["address"]
for out, script in (("others", Path(__file__).with_name("others.py")), ("example", sys.argv[1])):
    subprocess.run([Path(sys.executable).with_name("tensortap"), "run", "--out", out, script], check=True)
