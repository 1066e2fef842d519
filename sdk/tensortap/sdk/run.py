"""`tensortap run`: one command under the supervisor, in the foreground, here or in an image."""

from __future__ import annotations

import json
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensortap.containers.child import Command
from tensortap.containers.messages import say
from tensortap.containers.recording import Recording
from tensortap.containers.rules.checking import checked_rules
from tensortap.containers.signals import caught_signals
from tensortap.containers.supervisor import Supervisor, script_variables
from tensortap.core.config import parse_config, read_document
from tensortap.core.config.rules import rules_of
from tensortap.core.errors import ConfigError, StoreError, did_you_mean
from tensortap.core.stores import is_s3
from tensortap.sdk.plan import DEFAULT_OUTPUT, locate, new_job_name
from tensortap.sdk.verdict import say_verdict

SPOOL_VARIABLE = "TENSORTAP_SPOOL"
_SCRIPT_SUFFIXES = (".py", ".pyc", ".pyz")


@dataclass(frozen=True)
class RunPlan:
    """Attributes:
    spool: The folder that the config names for a trial on its way to S3, if it names one.
    """

    name: str
    command: Sequence[str]
    document: Mapping[str, Any]
    trial: str
    spool: str | None


def plan_run(command: Sequence[str], config_file: Path | None, out: str | None) -> RunPlan:
    document = read_document(config_file) if config_file else {}
    config = parse_config(document, str(config_file))
    if config_file and config.rules:
        document = checked_rules(document, str(config_file), str(config_file.parent))
    if command[0].endswith(_SCRIPT_SUFFIXES) and not os.path.exists(command[0]) and not shutil.which(command[0]):
        near = did_you_mean(command[0], map(str, Path(command[0]).parent.glob("*.py")))
        raise ConfigError(f"There is no script {command[0]}.{near or ' Check the path.'}")
    name = new_job_name(Path(next((part for part in command if part.endswith(".py")), command[0])).stem)
    trial = locate(out or config.s3_path or config.local_path or f"{DEFAULT_OUTPUT}/{name}")
    spool = locate(config.local_path) if is_s3(trial) and config.s3_path and config.local_path else None
    return RunPlan(name, command, document, trial, spool)


def run_here(plan: RunPlan) -> int:
    """Returns the command's exit code."""
    arguments = _resolve(plan.command)
    scratch = new_scratch() if is_s3(plan.trial) and not plan.spool else None
    remote = plan.trial if is_s3(plan.trial) else None
    with caught_signals() as signals:
        try:
            recording = Recording(plan.document, plan.spool or scratch or plan.trial, remote, {"job_name": plan.name})
        except StoreError:
            if scratch:
                shutil.rmtree(scratch)
            raise
        say(f"Recording to {plan.trial}")
        command = Command(os.path.basename(plan.command[0]), arguments, script_variables())
        outcome = Supervisor(recording, signals).run([command])
    if scratch and recording.delivered:
        shutil.rmtree(scratch, ignore_errors=True)
    if outcome.reason:
        say(outcome.reason)
    if remote is None or recording.delivered:
        say_verdict(plan.trial)
    say(f"See the trial with: tensortap show {shlex.quote(plan.trial)}")
    return outcome.exit_code


def new_scratch() -> str:
    parent = os.environ.get(SPOOL_VARIABLE) or tempfile.gettempdir()
    try:
        os.makedirs(parent, exist_ok=True)
        return os.path.realpath(tempfile.mkdtemp(prefix="tensortap-spool-", dir=parent))
    except OSError as error:
        raise StoreError(f"Cannot write to {parent}: {error.strerror}. Name another in {SPOOL_VARIABLE}.") from None


def _resolve(command: Sequence[str]) -> tuple[str, ...]:
    first, *rest = command
    if first.endswith(_SCRIPT_SUFFIXES) and os.path.exists(first):
        return (sys.executable, *command)
    # Our environment may not be activated, and only its launchers have the injector.
    if program := shutil.which(first, path=os.path.dirname(sys.executable)) or shutil.which(first):
        return (program, *rest)
    if first.endswith(".sh") and os.path.isfile(first):
        return (shutil.which("bash") or "sh", *command)
    if os.path.isfile(first) or os.path.isfile(os.path.join(first, "__main__.py")):
        return (sys.executable, *command)
    raise ConfigError(f"{first!r} is neither a script nor a program on PATH. Check its name.")


def run_in_image(plan: RunPlan, image: str) -> int:
    """Runs `tensortap run` inside, where this folder, the script's and the trial are at their usual paths."""
    from tensortap.containers.engine import connect, pull_if_missing
    from tensortap.sdk.docker_run import ContainerSpec, run_container

    with connect() as client:
        pull_if_missing(client, image)
    folders = [os.getcwd()]
    if plan.command[0].endswith((*_SCRIPT_SUFFIXES, ".sh")) and os.path.exists(plan.command[0]):
        folders.append(os.path.dirname(os.path.abspath(plan.command[0])))
    rules = rules_of(plan.document)
    folders += [os.path.dirname(rule.source) for rule in rules if rule.source]
    if "/" in folders:
        raise ConfigError("The root folder cannot be mounted in a container. Run this from your project's folder.")
    if written := plan.spool if is_s3(plan.trial) else plan.trial:
        os.makedirs(written, exist_ok=True)
        folders.append(written)

    scratch = new_scratch()
    config = Path(scratch, "config.json")
    paths = {"LocalPath": plan.spool, "S3OutputPath": plan.trial if plan.spool else None}
    config.write_text(json.dumps({**plan.document, **paths}))
    spec = ContainerSpec(
        name=plan.name,
        image=image,
        program="tensortap",
        arguments=["run", "--config", str(config), "--out", plan.trial, "--", *plan.command],
        mounts={folder: folder for folder in (*folders, scratch)},
        variables={SPOOL_VARIABLE: scratch, "PYTHONUNBUFFERED": "1"},
        folder=os.getcwd(),
        aws=is_s3(plan.trial),
        stdin=True,
    )
    try:
        with caught_signals() as signals:
            return run_container(spec.reaching(rules), signals)
    finally:
        config.unlink()
        with suppress(OSError):  # it still holds a spool that did not reach S3
            os.rmdir(scratch)
