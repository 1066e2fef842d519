"""The part of `tensortap run` that is where the script is: on this machine, or in an image."""

from __future__ import annotations

import json
import os
import socket
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tensortap.containers import relay
from tensortap.containers.cluster import find_hosts, wait_until
from tensortap.containers.contract.hosts import Hosts
from tensortap.containers.interpreter import MODULE, resolve_command
from tensortap.containers.messages import say
from tensortap.containers.supervisor.child import Command
from tensortap.containers.supervisor.notices import Notices
from tensortap.containers.supervisor.recording import Recording
from tensortap.containers.supervisor.signals import caught_signals, has_stop_signal
from tensortap.containers.supervisor.supervisor import Supervisor, script_variables
from tensortap.core.config import parse_config
from tensortap.core.errors import StoreError, TensortapError
from tensortap.core.secrets import Secrets
from tensortap.core.stores import is_s3

#: In the folder that a run in an image shares with its launcher: the plan, and the result.
PLAN = "plan.json"
RESULT = "result.json"
ELSEWHERE = "To record elsewhere, give --out."
#: How long a host waits for the first one to appear, before it evaluates the rules itself.
_FIRST_HOST_SECONDS = 30


@dataclass(frozen=True)
class RunPlan:
    """The plan of one `tensortap run`.

    Attributes:
        spool: The folder for a trial on its way to S3.
        may_be_shared: Whether the user has named the trial, so that other hosts may write to it too.
        kit: The `site` folder of a kit, for interpreters that lack tensortap.
    """

    name: str
    command: Sequence[str]
    document: Mapping[str, Any]
    trial: str
    spool: str | None
    may_be_shared: bool = False
    kit: str | None = None


@dataclass(frozen=True)
class RunResult:
    """The result of one `tensortap run`.

    Attributes:
        delivered: Whether all that this host recorded is in the trial.
        gives_verdict: False where another host of the job does.
    """

    exit_code: int
    delivered: bool
    gives_verdict: bool


def supervise(plan: RunPlan) -> RunResult:
    arguments = resolve_command(plan.command)
    hosts = find_hosts(plan.command, os.environ) if plan.may_be_shared else Hosts()
    secrets = Secrets(os.environ, parse_config(plan.document).options.keep_arguments)
    secrets.add_command(arguments)
    with caught_signals() as signals, tempfile.TemporaryDirectory(prefix="tensortap-") as scratch:
        is_interrupted = partial(has_stop_signal, signals)
        command = Command(_name(plan.command, hosts), arguments, _variables(arguments[0], plan.kit))
        recording = _start_recording(plan, hosts)
        if len(arguments) > len(plan.command) and _is_python(arguments[0]) and arguments[0] != sys.executable:
            say(f"Running {command.name} with {arguments[0]}")
        rule_results = Path(scratch, "rules.json")
        notices = _share_rules(recording, hosts, rule_results, is_interrupted)
        outcome = Supervisor(recording, signals, secrets, rule_results=rule_results, notices=notices).run([command])
        if outcome.reason:
            say(outcome.reason)
        gives_verdict = True
        if plan.may_be_shared and recording.delivered:
            with suppress(TensortapError):  # the verdict will say why the trial cannot be read
                gives_verdict = not recording.others.include_the_speaker()
            if gives_verdict:
                recording.await_other_hosts(is_interrupted)
    return RunResult(outcome.exit_code, recording.delivered, gives_verdict)


def supervise_in_image(shared: Path) -> int:
    with relay.connect_loopback():
        result = supervise(RunPlan(**json.loads((shared / PLAN).read_bytes())))
    (shared / RESULT).write_text(json.dumps(asdict(result)))
    return result.exit_code


def _start_recording(plan: RunPlan, hosts: Hosts) -> Recording:
    remote = plan.trial if is_s3(plan.trial) else None
    try:
        recording = Recording(plan.document, plan.spool or plan.trial, remote, {"job_name": plan.name}, hosts)
    except StoreError as error:
        raise StoreError(f"{error} {ELSEWHERE}") from error
    say(f"Recording to {plan.trial}")
    return recording


def _name(command: Sequence[str], hosts: Hosts) -> str:
    name = command[1] if command[0] == MODULE else os.path.basename(command[0])
    return f"{name} (task {hosts.rank}, on {socket.gethostname()})" if hosts.several else name


def _is_python(program: str) -> bool:
    return os.path.basename(program).startswith("python")


def _variables(program: str, kit: str | None) -> dict[str, str]:
    """Any program but our own interpreter may start a Python that lacks tensortap, so it gets the kit on PYTHONPATH."""
    variables = script_variables()
    if kit and not (_is_python(program) and os.path.dirname(program) == os.path.dirname(sys.executable)):
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, (kit, variables.get("PYTHONPATH"))))
    return variables


def _share_rules(recording: Recording, hosts: Hosts, results: Path, give_up: Callable[[], bool]) -> Notices | None:
    """The first host evaluates the rules for all. A task that turns out to have a trial of its own does so itself."""
    if not (recording.rules and hosts.several):
        return None
    if recording.is_first_host or wait_until(recording.others.include_the_first, _FIRST_HOST_SECONDS, give_up):
        return Notices(recording.path, hosts, results)
    recording.is_first_host = True
    return None
