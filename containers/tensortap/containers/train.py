"""The `train` entry point: runs the job that /opt/ml describes."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensortap.containers import instance, launchers, relay
from tensortap.containers.contract import hyperparameters as names
from tensortap.containers.contract import sagemaker
from tensortap.containers.contract.hosts import Hosts
from tensortap.containers.contract.hyperparameters import Hyperparameters
from tensortap.containers.contract.layout import FILES_CHANNEL, HYPERPARAMETERS, RESOURCES, Layout
from tensortap.containers.contract.requirements import overlay_environment
from tensortap.containers.contract.transfer import unpack
from tensortap.containers.contract.variables import network_variables, sagemaker_variables
from tensortap.containers.messages import say
from tensortap.containers.supervisor import torchrun
from tensortap.containers.supervisor.child import Command
from tensortap.containers.supervisor.notices import Notices
from tensortap.containers.supervisor.recording import Recording
from tensortap.containers.supervisor.rules.checking import checked_rules
from tensortap.containers.supervisor.rules.webhook_variables import with_webhooks
from tensortap.containers.supervisor.signals import (
    GRACE_VARIABLE,
    Signals,
    caught_signals,
    grace_seconds,
    has_stop_signal,
)
from tensortap.containers.supervisor.supervisor import JobOutcome, Supervisor, script_variables, time_limit
from tensortap.core import environment
from tensortap.core.aws import is_on_sagemaker
from tensortap.core.config import parse_config, read_document
from tensortap.core.errors import ConfigError, TensortapError
from tensortap.core.secrets import Secrets


def main(command: Sequence[str] = ()) -> int:
    if is_on_sagemaker():
        os.environ.setdefault(GRACE_VARIABLE, str(sagemaker.GRACE_SECONDS))
    with caught_signals() as signals, relay.connect_loopback():
        outcome = train(Layout(), signals, {}, command)
        if outcome.by_watch and is_on_sagemaker():
            sagemaker.stop_this_job()
    # A platform takes any other code for a failure, and cannot know that the job stopped itself.
    return 0 if outcome.by_watch else outcome.exit_code


def train(layout: Layout, signals: Signals, variables: Mapping[str, str], command: Sequence[str] = ()) -> JobOutcome:
    """Runs the job in `layout`. The script gets `variables` on top of our environment.

    `command` is another launcher, which then fetches and starts the script in its own way.
    """
    secrets = Secrets({**os.environ, **variables})
    try:
        for folder in (layout.model, layout.output / "data", layout.output / "intermediate"):
            folder.mkdir(parents=True, exist_ok=True)
        given = Hyperparameters(layout.read_config(HYPERPARAMETERS) or {})
        document = _debug_document(layout)
        secrets = given.secrets({**os.environ, **variables}, parse_config(document or {}).options.keep_arguments)
        with tempfile.TemporaryDirectory(prefix="tensortap-", ignore_cleanup_errors=True) as scratch:
            base = {**script_variables(), **variables}
            outcome = _run(layout, given, document, secrets, signals, base, Path(scratch), command)
    except (TensortapError, OSError) as error:
        outcome = JobOutcome("failed", 2, secrets.scrub(str(error)))
    if outcome.reason:
        say(outcome.reason)
    verdict = layout.verdict(outcome.status)
    with suppress(OSError):  # the disk may be full; the exit code still tells
        # SageMaker shows only the start of the file: first what the script wrote there, then the cause in one line.
        own = secrets.scrub(verdict.read_text(errors="replace")) if verdict.exists() else ""
        verdict.write_text("\n".join(filter(None, (own, outcome.reason, outcome.detail))), errors="replace")
    return outcome


def _debug_document(layout: Layout) -> Mapping[str, Any] | None:
    """The checked config, or None if nothing is to be recorded."""
    if not (path := layout.debug_config):
        return None
    document: Mapping[str, Any] = read_document(path)
    if not parse_config(document, str(path)).rules:
        return document
    return checked_rules(with_webhooks(document, os.environ), str(path), str(path.parent))


def _run(
    layout: Layout,
    given: Hyperparameters,
    document: Mapping[str, Any] | None,
    secrets: Secrets,
    signals: Signals,
    base: Mapping[str, str],
    scratch: Path,
    command: Sequence[str],
) -> JobOutcome:
    job_name = given.text(names.JOB_NAME) or os.environ.get("TRAINING_JOB_NAME", "")
    hosts = Hosts.of(layout)
    if is_on_sagemaker() and launchers.replaces_image_entry_point(command):
        instance_type = (layout.read_config(RESOURCES) or {}).get("current_instance_type", "")
        base = {**instance.nccl_variables(instance_type, hosts), **base, **instance.hostname_variables(hosts, scratch)}
        instance.await_hosts(hosts, give_up=lambda: has_stop_signal(signals))
    if launcher := launchers.launcher_arguments(command):
        commands = [Command(given.text(names.PROGRAM) or "The script", launcher, base, batch=True)]
    else:
        commands = _commands(layout, given, hosts, job_name, base, scratch)
    watches = [time_limit(float(given.all[names.MAX_RUN]))] if names.MAX_RUN in given.all else []

    recording = notices = None
    if document is not None and (path := layout.debug_config):
        config = parse_config(document, str(path))
        facts = {"job_name": job_name, "hyperparameters": secrets.conceal_settings(given.user)}
        written = config.local_path or str(layout.spool)
        recording = Recording(document, written, config.s3_path, facts, hosts, given.text(names.TRIAL))
        if config.rules and (hosts.several or path.parent == layout.channel(FILES_CHANNEL)):
            notices = Notices(recording.path, hosts, layout.rule_results)
    outcome = Supervisor(recording, signals, secrets, watches, layout.rule_results, hosts, notices).run(commands)
    if recording and recording.delivered:
        recording.remove_spool()
    return outcome


def _commands(
    layout: Layout, given: Hyperparameters, hosts: Hosts, job_name: str, base: Mapping[str, str], scratch: Path
) -> list[Command]:
    if kind := launchers.asked_distribution(given, launchers.TOOLKIT_DISTRIBUTIONS):
        raise ConfigError(
            f"The job asks for {kind}. tensortap cannot start that, and each host would train alone. "
            f"{launchers.DISTRIBUTION_ADVICE}"
        )
    program = given.text(names.PROGRAM) or os.environ.get("SAGEMAKER_PROGRAM", "")
    code = _code(layout, given)
    if not program or not (code / program).is_file():
        raise ConfigError(
            f"There is no script {program!r} in {code}. Name one with entry_point, the hyperparameter "
            f"{names.PROGRAM} or the variable SAGEMAKER_PROGRAM."
        )
    has_requirements = (code / "requirements.txt").is_file()
    python = overlay_environment(scratch / "environment") if has_requirements else sys.executable

    ours = sagemaker_variables(layout, given, hosts, program, job_name)
    variables = {**network_variables(hosts), **base, **ours, "PYTHONUNBUFFERED": "1"}
    if environment.GIT.lower() in given.all:
        variables[environment.GIT] = given.text(environment.GIT.lower())
    programs = dict.fromkeys([os.path.dirname(python), os.path.dirname(sys.executable)])
    for name, folders in (("PATH", programs), ("PYTHONPATH", [str(code)])):
        variables[name] = os.pathsep.join(filter(None, [*folders, variables.get(name)]))

    interpreter = {".py": [python], ".sh": [shutil.which("bash") or "sh"]}.get(Path(program).suffix, [])
    arguments = (*interpreter, os.path.join(".", program) if not interpreter else program, *given.arguments())
    script = Command(program, arguments, variables, str(code), batch=True, python=python)
    if torchrun.uses_torchrun(given):
        script = torchrun.under_torchrun(script, given, hosts, grace_seconds())
    if not has_requirements:
        return [script]
    pip = (python, "-m", "pip", "install", "--no-input", "--disable-pip-version-check", "-r", "requirements.txt")
    quiet = {**base, environment.DISABLE: "1"}
    return [Command("pip install -r requirements.txt", pip, quiet, str(code), batch=True), script]


def _code(layout: Layout, given: Hyperparameters) -> Path:
    source = given.text(names.SUBMIT_DIRECTORY) or os.environ.get("SAGEMAKER_SUBMIT_DIRECTORY", "")
    source = source.removeprefix("file://")
    if os.path.isdir(source):
        return Path(source)
    if source:
        unpack(source, layout.code)
    return layout.code
