"""The process that plays SageMaker's part for a job on this machine: it runs the job, saves its results, and tidies up.

It is apart from the caller of `fit`, so that the job ends well even if the caller exits or is killed. It reads its
orders from stdin and logs to stderr. On stdout it writes one line when it can take signals, then the result.
"""

from __future__ import annotations

import json
import os
import shutil
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tensortap.containers.contract.layout import Layout
from tensortap.containers.contract.transfer import pack
from tensortap.containers.messages import say
from tensortap.containers.supervisor.signals import Signals, caught_signals, describe_exit
from tensortap.core.errors import StoreError, TensortapError
from tensortap.core.format import keys
from tensortap.core.format.markers import Markers
from tensortap.core.secrets import Secrets
from tensortap.core.stores import FolderStore, is_s3, open_store
from tensortap.core.sync import advice
from tensortap.core.upload import Uploader
from tensortap.sdk.backends.checkpoints import CheckpointUploader
from tensortap.sdk.plan import JobPlan

LOG = "log.txt"
_REASON_BYTES = 16 << 10
_LOG_CHARACTERS = 2000

Execute = Callable[[JobPlan, Layout, Signals], int]


@dataclass
class JobResult:
    status: str
    reason: str = ""
    warnings: list[str] = field(default_factory=list)
    rules: list[dict[str, Any]] = field(default_factory=list)


def layout_of(folder: Path) -> Layout:
    return Layout(folder / "ml")


def main(execute: Execute) -> None:
    report = os.dup(1)
    os.dup2(2, 1)
    plan = JobPlan(**json.load(sys.stdin))
    folder = Path.cwd()
    with caught_signals() as signals:
        with suppress(BrokenPipeError):
            os.write(report, b"ready\n")
        checkpoints = _upload_checkpoints(plan, layout_of(folder))
        result = _run(execute, plan, folder, signals)
        if result.status == "Failed" and plan.trial:
            _end_for_killed_hosts(plan.trial, layout_of(folder), result.reason.partition("\n")[0])
        result.rules = layout_of(folder).read_rule_results()
        if _save(plan, folder, result, checkpoints):
            _clean_up(plan, folder, result)
        with suppress(BrokenPipeError), open(report, "w") as pipe:
            json.dump(asdict(result), pipe)


def _upload_checkpoints(plan: JobPlan, layout: Layout) -> CheckpointUploader | None:
    if not (plan.checkpoints and is_s3(plan.checkpoints)):
        return None
    uploader = CheckpointUploader(FolderStore(str(layout.checkpoints)), open_store(plan.checkpoints))
    uploader.start()
    return uploader


def _run(execute: Execute, plan: JobPlan, folder: Path, signals: Signals) -> JobResult:
    layout = layout_of(folder)
    try:
        code = execute(plan, layout, signals)
    except (TensortapError, OSError) as error:
        return JobResult("Failed", plan.secrets().scrub(str(error)))
    if layout.verdict("stopped").exists():
        return JobResult("Stopped", _read(layout.verdict("stopped")))
    if code == 0:
        return JobResult("Completed")
    if failure := _read(layout.verdict("failed")):
        return JobResult("Failed", failure)
    # With no verdict, the supervisor was stopped as it started, or was killed, or could not write.
    if code == 128 + signal.SIGTERM:
        return JobResult("Stopped", "Stopped by SIGTERM.")
    full = f" No space left on the disk of {folder}." if shutil.disk_usage(folder).free < 1 << 20 else ""
    log = plan.secrets().scrub(_read(folder / LOG, last=_REASON_BYTES))[-_LOG_CHARACTERS:]
    return JobResult("Failed", f"The job {describe_exit(128 - code if code > 128 else code)}.{full}\n{log}".strip())


def _end_for_killed_hosts(trial: str, layout: Layout, reason: str) -> None:
    """Otherwise the trial would read as running, and then as lost, or as stopped if other hosts were."""
    written = FolderStore(str(layout.spool) if is_s3(trial) else trial)
    with suppress(StoreError):
        listings = keys.parse_index(written.list(keys.INDEX))
        killed = [one.stream for one in listings if one.stream.role == "host" and not one.ended]
        for stream in killed:
            Markers(written, stream).end("failed", reason)
        if killed and is_s3(trial):
            uploader = Uploader(written, open_store(trial), lambda stream: True, say)
            uploader.start()
            if uploader.finish():
                shutil.rmtree(written.location, ignore_errors=True)


def _read(path: Path, last: int | None = None) -> str:
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - last) if last else 0)
            return file.read(_REASON_BYTES).decode(errors="replace").strip()
    except OSError:
        return ""


def _save(plan: JobPlan, folder: Path, result: JobResult, checkpoints: CheckpointUploader | None) -> bool:
    """A job whose model cannot be saved has failed, whatever its script did."""
    layout = layout_of(folder)
    store = open_store(plan.output)
    try:
        for name, source in (("model.tar.gz", layout.model), ("output.tar.gz", layout.output)):
            members = sorted(path for path in source.iterdir() if path != layout.spool)
            if isinstance(store, FolderStore):
                with store.create(name) as file, open(file.fileno(), "wb", closefd=False) as buffered:
                    pack(buffered, members)
            else:
                with (folder / name).open("wb") as file:
                    pack(file, members)
                store.put_file(name, str(folder / name))
        store.put_file(LOG, str(_scrubbed_copy(folder / LOG, plan.secrets())))
        if checkpoints and not checkpoints.finish():
            raise StoreError(f"Not all checkpoints reached {plan.checkpoints}.")
    except (TensortapError, OSError) as error:
        problem = f"Its results could not be saved to {plan.output}: {error} They are kept in {folder}."
        result.status = "Failed"
        result.reason = f"{result.reason}\n{problem}".strip()
        return False
    return True


def _scrubbed_copy(log: Path, secrets: Secrets) -> Path:
    """The log is printed as the script wrote it, but stored without the job's secrets."""
    copy = log.with_suffix(".scrubbed")
    with log.open("rb") as source, copy.open("wb") as target:
        while lines := source.readlines(1 << 20):
            text = b"".join(lines).decode(errors="surrogateescape")
            target.write(secrets.scrub(text).encode(errors="surrogateescape"))
    return copy


def _clean_up(plan: JobPlan, folder: Path, result: JobResult) -> None:
    spool = layout_of(folder).spool
    left = set(FolderStore(str(spool)).list(""))
    if left and plan.trial and not plan.source:  # with no supervisor, the script uploads and leaves its spool
        with suppress(StoreError):
            left -= set(open_store(plan.trial).list(""))
    if left:
        kept = f"The rest is kept in {spool}. {advice(spool, str(plan.trial))}"
        result.warnings.append(f"Not all of the trial reached {plan.trial}. {kept}")
    else:
        shutil.rmtree(folder, ignore_errors=True)
