"""Trains each run in a fork of this process, so that PyTorch is imported once. run.py calls it.

    python record.py FOLDER SEED quick|all [PATTERN]

A fork starts tensortap as a new interpreter would, through the installed tensortap.pth and a config with only a path.
"""

import atexit
import dataclasses
import gc
import importlib
import json
import os
import random
import re
import shutil
import site
import sys
from pathlib import Path

import numpy as np
import torch
import torch._dynamo  # every optimizer imports it
from cases import CASES

import tensortap.injector.torch  # noqa: F401  (patches nothing until it is started)

for module in sorted(Path(__file__).parent.glob("*_runs.py")):
    importlib.import_module(module.stem)


def record(case, folder, seed):
    """Returns only in the fork, which then trains."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    if pid := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if code:
            sys.exit(f"{case.name} exited with {code}:\n{(folder / 'output').read_text()[-3000:]}")
        labels = dataclasses.asdict(dataclasses.replace(case, train=None))
        (folder / "labels.json").write_text(json.dumps(labels))
        return False
    os.chdir(folder)
    output = os.open("output", os.O_WRONLY | os.O_CREAT)
    os.dup2(output, 1)
    os.dup2(output, 2)
    Path("config.json").write_text('{"LocalPath": "trial"}')
    os.environ["TENSORTAP_CONFIG"] = "config.json"
    for packages in site.getsitepackages():
        site.addpackage(packages, "tensortap.pth", None)
    for seed_with in (random.seed, np.random.seed, torch.manual_seed):
        seed_with(seed)
    return True


def main(folder, seed, part, pattern=""):
    torch.set_num_threads(1)
    gc.freeze()  # so that a fork does not copy every page
    for case in CASES.values():
        target = Path(folder, case.name).absolute()
        wanted = (case.quick or part == "all") and re.search(pattern, f"{case.batch}/{case.name}")
        if wanted and not (target / "labels.json").exists() and record(case, target, int(seed)):
            case.train()
            atexit._run_exitfuncs()
            os._exit(0)  # tearing PyTorch down would take longer than the training


if __name__ == "__main__":
    main(*sys.argv[1:])
