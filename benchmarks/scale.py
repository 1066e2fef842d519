"""How reading scales, on a folder and on a real S3 server: `python -m benchmarks.scale`, from the repository's root.

Each reading runs in a process of its own, so that its time, peak memory and requests are its alone.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import boto3
import numpy as np

from tensortap.core.config import parse_config
from tensortap.core.format.keys import new_token
from tensortap.core.kinds import Kind, TensorInfo
from tensortap.core.modes import ModeKeys
from tensortap.core.statistics import summarize
from tensortap.core.stores import FolderStore, open_store
from tensortap.injector.recording.output import Destination
from tensortap.injector.recording.readings import Reading
from tensortap.injector.recording.recorder import Recorder
from tests.support import REPOSITORY
from tests.support.cli import tensortap
from tests.support.recording import NumpyOps, Recording
from tests.support.s3 import s3_server

HERE = Path(__file__).parent
PARTS = ("small", "long", "sweep", "bulk")
BUCKET = "s3://scale"
FIVE = {"save_all": True, "save_interval": 1, "reductions": "min,max,mean,std,l2"}


def read(python: str, what: str, *arguments: object) -> dict[str, float]:
    argv = [python, str(HERE / "readings.py"), what, *map(str, arguments)]
    env = {**os.environ, "SMDEBUG_LOG_LEVEL": "off"}
    return json.loads(subprocess.check_output(argv, env=env).splitlines()[-1])


def show(label: str, found: dict[str, float]) -> None:
    requests = f"{found['requests']:6} requests" if found["requests"] else ""
    times = f"{found['seconds']:9.3f} s{found['cpu']:7.1f} s of CPU"
    print(f"{label:56}{times}{found['megabytes']:7.0f} MB{requests}", flush=True)


def upload(folder: Path) -> str:
    local = FolderStore(str(folder))
    remote = open_store(f"{BUCKET}/{folder.name}")
    for key in local.list(""):
        remote.put_file(key, local.path(key))
    return remote.location


def record_statistics(folder: Path, steps: int, tensors: int) -> None:
    """Weights and gradients with made-up statistics, through the real recorder."""
    recorder = Recorder(parse_config({"HookParameters": FIVE}), Destination(str(folder), new_token()), {})
    infos = [
        TensorInfo(f"{prefix}Net_{n}.weight", kind, "Net", str(n), "Linear", n, f"Net_{n}.weight" if prefix else "")
        for n in range(tensors // 2)
        for prefix, kind in (("", Kind.WEIGHT), ("gradient/", Kind.GRADIENT))
    ]
    slot = recorder.selection.slot
    loss = slot(TensorInfo("loss", Kind.LOSS, objective=True))
    columns = [slot(info).target("float32", 2, ("moments",), False, None) for info in infos]
    rng = np.random.default_rng(0)
    readings = [
        {column: Reading("float32", (8, 8), summarize(rng.normal(size=64), ["moments"])) for column in columns}
        for _ in range(7)
    ]
    for number in range(steps):
        step = recorder.begin(ModeKeys.TRAIN, NumpyOps())
        step.readings.add_scalar(loss, [1 + 100 / (number + 50)], "float32")
        step.readings.by_target.update(readings[number % 7])
        recorder.commit(step, NumpyOps())
    recorder.close("completed")


def beside_smdebug(folder: Path, smdebug: str) -> None:
    """The same script, for 1,000 steps and 13 tensors, under each."""
    for name, python in (("ours", sys.executable), ("smdebug", smdebug)):
        subprocess.run([python, str(HERE / "small_job.py"), folder / name], check=True, stdout=subprocess.DEVNULL)
    ours, theirs = read(sys.executable, "losses", folder / "ours"), read(smdebug, "losses", folder / "smdebug")
    show("1,000 steps of 13 tensors, a folder", ours)
    show(f"  smdebug, {theirs['seconds'] / ours['seconds']:.0f} times as long", theirs)
    show("1,000 steps of 13 tensors, S3", read(sys.executable, "losses", upload(folder / "ours")))


def long_runs(folder: Path, steps: int, tensors: int) -> None:
    for size in ((steps // 10, tensors), (steps, tensors // 10), (steps, tensors)):
        record_statistics(trial := folder / "{}x{}".format(*size), *size)
        label = "{:,} steps of {:,} tensors".format(*size)
        show(f"{label}, a folder: a series", read(sys.executable, "series", trial))
        show(f"{label}, S3: a series", read(sys.executable, "series", upload(trial)))
        show(f"{label}, a folder: diagnose", read(sys.executable, "diagnose", trial))
        show(f"{label}, a folder: report", read(sys.executable, "report", trial))
        shutil.rmtree(trial)


def sweep(folder: Path) -> None:
    """A hundred copies of a real run of 120 steps."""
    first = folder / "sweep/0"
    tensortap("run", "--out", first, REPOSITORY / "tests/report/train.py", "healthy", cwd=folder)
    for number in range(1, 100):
        shutil.copytree(first, first.with_name(str(number)))
    show("100 trials, a folder: compare", read(sys.executable, "compare", first.parent))
    show("100 trials, S3: compare", read(sys.executable, "compare", upload(first.parent)))


def bulk(folder: Path) -> None:
    for name, steps, megabytes in (("many", 128, 4), ("large", 2, 256)):
        recording = Recording(folder / name)
        for _ in range(steps):
            recording.step({"w": np.ones(megabytes << 18, np.float32)})
        recording.close()
        place = upload(folder / name)
        runs = [(read(sys.executable, "values", place), read(sys.executable, "boto3", place)) for _ in range(3)]
        ours, plain = sorted(runs, key=lambda pair: pair[1]["seconds"] / pair[0]["seconds"])[1]
        show(f"{steps} tensors of {megabytes} MB, at {plain['seconds'] / ours['seconds']:.0%} of boto3's rate", ours)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--steps", type=int, default=100_000, help="with 1,000 tensors, this takes 40 GB of disk")
    parser.add_argument("--tensors", type=int, default=1000)
    parser.add_argument("--smdebug", metavar="PYTHON", help="an interpreter that has the real smdebug")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as data, s3_server(Path(data)) as url:
        os.environ["AWS_ENDPOINT_URL"] = url
        boto3.client("s3").create_bucket(Bucket=BUCKET.removeprefix("s3://"))
        if "small" in options.parts and options.smdebug:
            beside_smdebug(Path(scratch), options.smdebug)
        if "long" in options.parts:
            long_runs(Path(scratch), options.steps, options.tensors)
        if "sweep" in options.parts:
            sweep(Path(scratch))
        if "bulk" in options.parts:
            bulk(Path(scratch))


if __name__ == "__main__":
    main()
