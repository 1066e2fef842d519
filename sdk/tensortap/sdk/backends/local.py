"""Starts a runner process and follows it, for both back ends on this machine."""

from __future__ import annotations

import codecs
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from contextlib import suppress
from dataclasses import asdict
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from tensortap.containers.messages import say
from tensortap.containers.supervisor.signals import describe_exit, grace_seconds
from tensortap.containers.supervisor.supervisor import script_variables
from tensortap.core.errors import ConfigError, StoreError
from tensortap.core.format import keys
from tensortap.core.stores import open_store
from tensortap.sdk.backends.cloud import CloudSettings
from tensortap.sdk.backends.identity import with_session
from tensortap.sdk.backends.runner import LOG, JobResult, layout_of
from tensortap.sdk.backends.staging import encryption, stage
from tensortap.sdk.description import LogMetrics, platform_members
from tensortap.sdk.inputs import check_local_channels
from tensortap.sdk.job import JobFailed, TrainingJob, rule_statuses, show_log
from tensortap.sdk.plan import JobPlan

_START_SECONDS = 300
#: How long a job may take beyond its max_run, to stop and to save its results.
_OVERTIME_SECONDS = 3600
_POLL_SECONDS = 0.1
#: The settings for SageMaker that mean the same on this machine.
_HONOURED = ("enable_network_isolation", "input_mode", "metric_definitions", "output_kms_key")


def start(plan: JobPlan, runner_module: str, session: Any) -> TrainingJob:
    if sys.platform == "win32":
        raise ConfigError("A job on this machine needs Linux or macOS. On Windows, use WSL, or run it on SageMaker.")
    grace_seconds()
    check_local_channels(plan)
    _check_unused(plan)
    for place in filter(None, (plan.output, plan.trial, plan.tensorboard)):
        if open_store(place).list(""):
            raise ConfigError(f"{place} already holds the results of a job. Choose another job_name.")
    variables = {**script_variables(), **encryption(plan)}
    if plan.s3_paths:
        variables = with_session(variables, session)
    folder = Path(tempfile.mkdtemp(prefix="tensortap-job-")).resolve()
    try:
        stage(plan, layout_of(folder))
        for place in filter(None, (plan.output, plan.trial, plan.tensorboard)):
            _check_writable(place, plan.cloud.get("output_kms_key"))
        job = _LocalJob(plan, runner_module, folder, variables)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    say(f"Started the job {plan.name}." + (f" Its trial is {plan.trial}" if plan.trial else ""))
    job.await_trial()
    return job


def _check_unused(plan: JobPlan) -> None:
    """Refuses what would change the script's data, and names the arguments that have no effect on this machine."""
    if plan.cloud.get("input_mode") == "Pipe":
        raise ConfigError('input_mode is "Pipe", but on this machine a channel is a folder. Use "File".')
    defaults = asdict(CloudSettings())
    given = {name: value for name, value in plan.cloud.items() if value != defaults.get(name) and name not in _HONOURED}
    if plan.instance_type == "process":
        given |= {
            "image_uri": plan.image,
            "gpus": plan.gpus,
            "shm_size": plan.shm_size,
            "checkpoint_local_path (the script finds the folder in SM_CHECKPOINT_DIR)": plan.container_checkpoints,
            "container_local_output_path": plan.container_trial,
        }
    if unused := [name for name, value in given.items() if value]:
        say(f'With instance_type="{plan.instance_type}", these have no effect: {", ".join(unused)}.')


def _check_writable(place: str, kms_key: str | None) -> None:
    store = open_store(place, kms_key=kms_key)
    store.put(".probe", b"")
    with suppress(StoreError):
        store.delete(".probe")


class _LocalJob(TrainingJob):
    def __init__(self, plan: JobPlan, runner_module: str, folder: Path, variables: dict[str, str]) -> None:
        super().__init__(plan)
        self._folder = folder
        self._created = datetime.now(timezone.utc)
        self._deadline = time.monotonic() + plan.max_run + _OVERTIME_SECONDS
        self._result = JobResult("InProgress")
        self._stopping = False
        self._ready = threading.Event()
        self._ended = threading.Event()
        self._end_time: datetime | None = None
        self._rule_results: list[dict[str, Any]] = []

        # The runner removes the folder at the end; this descriptor keeps the log readable.
        self._log = os.open(folder / LOG, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o644)
        weakref.finalize(self, os.close, self._log)
        self._metrics = LogMetrics(plan.cloud["metric_definitions"], self._log)
        self._shown = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._runner = subprocess.Popen(
            [sys.executable, "-m", runner_module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            cwd=folder,
            env=variables,
            start_new_session=True,
        )
        threading.Thread(target=self._listen, name=f"tensortap-{plan.name}", daemon=True).start()

    def _listen(self) -> None:
        requests = self._runner.stdin
        reports = self._runner.stdout
        assert requests is not None
        assert reports is not None
        with suppress(BrokenPipeError), requests:
            requests.write(json.dumps(asdict(self._plan), default=str).encode())
        with reports:
            while reports.readline() not in (b"ready\n", b""):
                pass
            self._ready.set()
            report = reports.read()
        code = self._runner.wait()
        try:
            result = JobResult(**json.loads(report))
        except ValueError:
            result = JobResult("Failed", f"The job's runner {describe_exit(code)}. Its files are in {self._folder}.")
        self._result = result
        self._end_time = datetime.now(timezone.utc)
        self._ended.set()

    def await_trial(self) -> None:
        """An image that brings its own code may start its trial late or never, so that one is not awaited."""
        store = open_store(self._plan.trial) if self._plan.trial and self._plan.source else None
        deadline = time.monotonic() + _START_SECONDS
        try:
            self._ready.wait(_START_SECONDS)
            while store and time.monotonic() < deadline and not self._ended.wait(_POLL_SECONDS):
                with suppress(StoreError):
                    if store.list(keys.INDEX):
                        return
        except KeyboardInterrupt:
            self._stop_and_follow(show=False)
            raise

    def describe(self) -> dict[str, Any]:
        plan = self._plan
        result = self._result
        ended = self._end_time
        status = "Stopping" if self._stopping and result.status == "InProgress" else result.status
        # The runner removes the job's folder just before it reports, so what was last read there stands meanwhile.
        self._rule_results = result.rules or layout_of(self._folder).read_rule_results() or self._rule_results
        rules = rule_statuses(self._plan.rules, self._rule_results, status, self._created, f"local:{self.name}")
        description = {
            "TrainingJobName": plan.name,
            "TrainingJobStatus": status,
            "FailureReason": result.reason if result.status == "Failed" else None,
            "StopReason": result.reason if result.status == "Stopped" else None,
            "HyperParameters": dict(plan.hyperparameters),
            "AlgorithmSpecification": {"TrainingImage": plan.image, "TrainingInputMode": "File"},
            "ResourceConfig": {"InstanceType": plan.instance_type, "InstanceCount": plan.hosts},
            "ModelArtifacts": {"S3ModelArtifacts": plan.model_data},
            "CreationTime": self._created,
            "TrainingStartTime": self._created,
            "TrainingEndTime": ended,
            "DebugRuleEvaluationStatuses": rules or None,
            **platform_members(plan, status, self._created, ended, self._metrics),
        }
        return {key: value for key, value in description.items() if value is not None}

    def stop(self) -> None:
        self._ready.wait(_START_SECONDS)
        self._stopping = True
        self._runner.terminate()

    def wait(self, logs: bool | str = True, timeout: float | None = None) -> None:
        show = logs not in (False, None, "None")
        try:
            self._follow(show, self._deadline if timeout is None else time.monotonic() + timeout)
        except KeyboardInterrupt:
            self._stop_and_follow(show)
            raise
        if self._result.status == "Failed":
            raise JobFailed(f"The job {self.name} failed. {self._result.reason}")
        if self._result.status == "Stopped":
            say(f"The job {self.name} was stopped. {self._result.reason}")

    def _stop_and_follow(self, show: bool) -> None:
        self.stop()
        say(f"Stopping the job {self.name}. Press Ctrl-C again to leave it to end by itself.")
        self._follow(show, time.monotonic() + grace_seconds() + _OVERTIME_SECONDS)

    def _follow(self, show: bool, deadline: float) -> None:
        ended = False
        while not ended:
            ended = self._ended.wait(_POLL_SECONDS)
            if show:
                self._show_log()
            if not ended and time.monotonic() > deadline:
                raise TimeoutError(f"The job {self.name} has not ended. Wait again, or call stop().")
        while self._result.warnings:
            say(self._result.warnings.pop())

    def _show_log(self) -> None:
        size = os.fstat(self._log).st_size
        while self._shown < size and (data := os.pread(self._log, 1 << 20, self._shown)):
            self._shown += len(data)
            show_log(self._decoder.decode(data))
