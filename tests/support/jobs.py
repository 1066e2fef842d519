"""Scripts that need no framework, and ways to look at what a job left."""

from __future__ import annotations

import io
import json
import tarfile
from pathlib import Path

from tensortap.core.stores import open_store
from tensortap.trials import Trial, create_trial

SECRET = "hunter2hunter2"
DDP_SCRIPT = Path(__file__).with_name("ddp_script.py")
TORCHRUN = {"torch_distributed": {"enabled": True}}
#: Values that a shell, a template or a parser of numbers would change.
AWKWARD = ["a b", "it's", '{"k": 1}', "$HOME", "*", "007", "", "$$ ${local_rank}"]
#: Prints "ready", and on SIGTERM "handled". With a model folder, it saves a checkpoint first.
PATIENT = """
    import os, signal, sys, time

    def handle(number, frame):
        time.sleep(0.3)
        if "SM_MODEL_DIR" in os.environ:
            with open(os.environ["SM_MODEL_DIR"] + "/checkpoint", "a") as file:
                file.write("saved")
        print("handled", flush=True)
        sys.exit(0)

    signal.signal(signal.SIGTERM, handle)
    print("ready", flush=True)
    time.sleep(200)
"""


def trial_of(estimator) -> Trial:
    return create_trial(estimator.latest_job_debugger_artifacts_path())


def archive(model_data: str, name: str = "model.tar.gz") -> dict[str, bytes]:
    """The files in a job's model.tar.gz, or in the archive of another name beside it."""
    data = open_store(model_data.rpartition("/")[0]).read(name)
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        return {member.name: tar.extractfile(member).read() for member in tar if member.isfile()}


def leftovers(workspace: Path) -> list[Path]:
    return list(workspace.with_name("tmp").glob("tensortap-*"))


def logged(workspace: Path, text: str) -> bool:
    """Whether the job that is running has printed this."""
    return any(text in log.read_text() for log in workspace.with_name("tmp").glob("tensortap-job-*/log.txt"))


def reports_of_ranks(model_data: str) -> list[dict]:
    """What the workers of `DDP_SCRIPT` saved."""
    return [json.loads(data) for _, data in sorted(archive(model_data).items())]
