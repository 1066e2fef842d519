"""`tensortap run`: one command under the supervisor, in the foreground, here or in an image."""

from __future__ import annotations

import json
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from tensortap.containers.images.kit import link_kit
from tensortap.containers.interpreter import MODULE, SCRIPT_SUFFIXES
from tensortap.containers.messages import say
from tensortap.containers.run import ELSEWHERE, PLAN, RESULT, RunPlan, RunResult, supervise
from tensortap.containers.supervisor.rules.checking import checked_rules
from tensortap.containers.supervisor.signals import caught_signals, describe_exit
from tensortap.core.config import parse_config, read_document
from tensortap.core.config.rules import rules_of
from tensortap.core.errors import ConfigError, StoreError, did_you_mean
from tensortap.core.format.keys import INDEX
from tensortap.core.stores import is_s3
from tensortap.core.sync import advice
from tensortap.sdk.plan import DEFAULT_OUTPUT, locate, new_job_name
from tensortap.sdk.verdict import say_verdict

SPOOL_VARIABLE = "TENSORTAP_SPOOL"


def plan_run(command: Sequence[str], config_file: Path | None, out: str | None) -> RunPlan:
    if sys.platform == "win32":
        raise ConfigError("`tensortap run` needs Linux or macOS. On Windows, use it in WSL.")
    document = read_document(config_file) if config_file else {}
    config = parse_config(document, str(config_file))
    if config_file and config.rules:
        document = checked_rules(document, str(config_file), str(config_file.parent))
    if command[0].endswith(SCRIPT_SUFFIXES) and not os.path.exists(command[0]) and not shutil.which(command[0]):
        near = did_you_mean(command[0], map(str, Path(command[0]).parent.glob("*.py")))
        raise ConfigError(f"There is no script {command[0]}.{near or ' Check the path.'}")
    script = next((part for part in command if part.endswith(".py")), command[0])
    name = new_job_name(command[1] if command[0] == MODULE else Path(script).stem)
    named = out or config.s3_path or config.local_path
    trial = locate(named or f"{DEFAULT_OUTPUT}/{name}")
    spool = locate(config.local_path) if is_s3(trial) and config.s3_path and config.local_path else None
    return RunPlan(name, command, document, trial, spool, may_be_shared=bool(named))


def run_here(plan: RunPlan) -> int:
    """Returns the command's exit code."""
    scratch = new_scratch() if is_s3(plan.trial) and not plan.spool else None
    try:
        with tempfile.TemporaryDirectory(prefix="tensortap-kit-") as kit:
            link_kit(Path(kit))
            result = supervise(replace(plan, spool=plan.spool or scratch, kit=kit))
    except (ConfigError, StoreError):  # it has not started
        if scratch:
            shutil.rmtree(scratch)
        raise
    if scratch and result.delivered:
        shutil.rmtree(scratch, ignore_errors=True)
    _conclude(plan, result)
    return result.exit_code


def _conclude(plan: RunPlan, result: RunResult) -> None:
    if not result.gives_verdict:
        say(f"The job's first host gives the verdict, as does: tensortap diagnose {shlex.quote(plan.trial)}")
        return
    if result.delivered:
        say_verdict(plan.trial)
    say(f"See the trial with: tensortap show {shlex.quote(plan.trial)}")


def new_scratch() -> str:
    parent = os.environ.get(SPOOL_VARIABLE) or tempfile.gettempdir()
    try:
        os.makedirs(parent, exist_ok=True)
        return os.path.realpath(tempfile.mkdtemp(prefix="tensortap-spool-", dir=parent))
    except OSError as error:
        raise StoreError(f"Cannot write to {parent}: {error.strerror}. Name another in {SPOOL_VARIABLE}.") from None


def run_in_image(plan: RunPlan, image: str, gpus: str | None = None, shm_size: str | None = None) -> int:
    """Inside, this folder, the script's and the trial are at their usual paths."""
    from tensortap.containers.images.engine import connect, pull_if_missing
    from tensortap.sdk.backends.docker.any_image import with_tensortap
    from tensortap.sdk.backends.docker.run import run_containers
    from tensortap.sdk.backends.docker.spec import ContainerSpec

    with connect() as client:
        pull_if_missing(client, image)
    folders = [os.getcwd()]
    if plan.command[0].endswith((*SCRIPT_SUFFIXES, ".sh")) and os.path.exists(plan.command[0]):
        folders.append(os.path.dirname(os.path.abspath(plan.command[0])))
    rules = rules_of(plan.document)
    folders += [os.path.dirname(rule.source) for rule in rules if rule.source]
    if "/" in folders:
        raise ConfigError("The root folder cannot be mounted in a container. Run this from your project's folder.")
    if written := plan.spool if is_s3(plan.trial) else plan.trial:
        try:
            os.makedirs(written, exist_ok=True)
        except OSError as error:
            raise StoreError(f"Cannot write {written}: {error.strerror}. {ELSEWHERE}") from None
        folders.append(written)

    scratch = Path(new_scratch())
    spool = scratch / "spool"
    inner = replace(plan, spool=plan.spool or (str(spool) if is_s3(plan.trial) else None))
    (scratch / PLAN).write_text(json.dumps(asdict(inner)))
    spec = ContainerSpec(
        name=plan.name,
        image=image,
        program="tensortap",
        arguments=["supervise", str(scratch)],
        mounts={folder: folder for folder in (*folders, str(scratch))},
        variables={"PYTHONUNBUFFERED": "1"},
        folder=os.getcwd(),
        aws=is_s3(plan.trial),
        stdin=True,
        gpus=gpus,
        shm_size=shm_size,
    )
    result = None
    try:
        with caught_signals() as signals, tempfile.TemporaryDirectory(prefix="tensortap-") as kit:
            (code,) = run_containers(
                [with_tensortap(spec.with_rule_access(rules), Path(kit).resolve())], signals
            ).values()
        with suppress(OSError, ValueError):
            result = RunResult(**json.loads((scratch / RESULT).read_bytes()))
    finally:
        if result.delivered if result else not any(spool.glob(f"{INDEX}/*worker*")):
            shutil.rmtree(scratch, ignore_errors=True)
        else:
            (scratch / PLAN).unlink()
    if result:
        _conclude(plan, result)
    elif code > 128:
        kept = f" What did not reach S3 is in {spool}. {advice(spool, plan.trial)}" if spool.exists() else ""
        say(f"The container {describe_exit(128 - code)}.{kept}")
    return code
