"""A job on SageMaker, as its launcher sees it."""

from __future__ import annotations

import math
import re
import time
from contextlib import suppress
from typing import Any

from tensortap.containers.messages import say
from tensortap.containers.supervisor import notices
from tensortap.containers.supervisor.signals import signal_name
from tensortap.core import launched
from tensortap.core.errors import TensortapError
from tensortap.core.format import keys
from tensortap.core.format.markers import read_marker
from tensortap.sdk.backends.sagemaker.aws import Aws, AwsError
from tensortap.sdk.backends.sagemaker.logs import Logs
from tensortap.sdk.description import debug_hook_config
from tensortap.sdk.job import RUNNING, JobFailed, TrainingJob, rule_statuses, show_log
from tensortap.sdk.plan import JobPlan

_LIMITS = {"MaxRuntimeExceeded": "max_run", "MaxWaitTimeExceeded": "max_wait"}
_FINAL_ERRORS = ("ResourceNotFound", "AccessDeniedException")
_LONGEST_PAUSE_SECONDS = 10.0
#: CloudWatch gets a job's last lines a little after the job has ended.
_LATE_LINES_SECONDS = 3.0
#: How long AWS may fail to answer before a wait gives up.
_OUTAGE_SECONDS = 900
#: How long a job may take beyond its limits, which leave out the wait for an instance.
_OVERTIME_SECONDS = 24 * 3600


class SageMakerJob(TrainingJob):
    def __init__(self, plan: JobPlan, aws: Aws) -> None:
        super().__init__(plan)
        self._aws = aws
        self._trial = aws.store(plan.trial) if plan.trial else None
        self._logs: Logs | None = Logs(aws, plan.name, plan.hosts > 1)
        self._stage = ""
        if plan.trial:  # this keeps the job known for as long as the process lives
            launched.expect(plan.trial, self._is_running)

    @property
    def model_data(self) -> str:
        is_folder = self._plan.cloud.get("disable_output_compression")
        return f"{self._plan.output}/model/" if is_folder else self._plan.model_data

    def _is_running(self) -> bool:
        try:
            return self._raw_description()["TrainingJobStatus"] in RUNNING
        except AwsError as error:
            return error.code not in _FINAL_ERRORS

    def describe(self) -> dict[str, Any]:
        description = self._raw_description()
        status = description["TrainingJobStatus"]
        if self._trial and self._plan.rules:
            results = notices.read_notice(self._trial, notices.RULES) or []
            # A role that may not call StopTrainingJob leaves a job that a rule stopped as Completed.
            if status not in ("Failed", "Deleting") and (stop := notices.read_notice(self._trial, notices.STOP)):
                status = "Stopping" if status in RUNNING else "Stopped"
                description["StopReason"] = stop["reason"]
            statuses = rule_statuses(
                self._plan.rules, results, status, description["CreationTime"], description["TrainingJobArn"]
            )
            description |= {"TrainingJobStatus": status, "DebugRuleEvaluationStatuses": statuses}
        if hook := debug_hook_config(self._plan):
            description.setdefault("DebugHookConfig", hook)
        if status == "Stopped" and "StopReason" not in description:
            limit = _LIMITS.get(description.get("SecondaryStatus", ""))
            description["StopReason"] = f"The job ran for its {limit}." if limit else "Stopped by StopTrainingJob."
        return description

    def _raw_description(self) -> dict[str, Any]:
        if (description := self._aws.describe_job(self.name)) is None:
            raise AwsError(f"SageMaker has no job {self.name} in {self._aws.region}.", "ResourceNotFound")
        return description

    def stop(self) -> None:
        try:
            self._aws.call("sagemaker", "stop_training_job", TrainingJobName=self.name)
        except AwsError:
            if self._raw_description()["TrainingJobStatus"] == "InProgress":
                raise

    def wait(self, logs: bool | str = True, timeout: float | None = None) -> None:
        """Ctrl-C leaves the job running, as in SageMaker's SDK: it may be days old, and only being looked at."""
        longest = (self._plan.cloud.get("max_wait") or self._plan.max_run) + _OVERTIME_SECONDS
        show = logs not in (False, None, "None")
        try:
            self._follow(show, time.monotonic() + (longest if timeout is None else timeout))
        except KeyboardInterrupt:
            say(f"The job goes on, at a cost. End it with Estimator.attach({self.name!r}).latest_training_job.stop().")
            raise
        description = self.describe()
        if description["TrainingJobStatus"] == "Failed":
            raise JobFailed(f"The job {self.name} failed. {self._failure(description.get('FailureReason', ''))}")
        if description["TrainingJobStatus"] == "Deleting":
            raise JobFailed(f"SageMaker is deleting the job {self.name}, and no longer says how it ended.")
        if description["TrainingJobStatus"] == "Stopped":
            say(f"The job {self.name} was stopped. {description['StopReason']}")

    def _follow(self, show: bool, deadline: float) -> None:
        began = answered = time.monotonic()
        while True:
            try:
                description = self._raw_description()
            except AwsError as error:
                if error.code in _FINAL_ERRORS or time.monotonic() > answered + _OUTAGE_SECONDS:
                    raise AwsError(f"{error} The job may still run; see Estimator.attach({self.name!r}).") from None
            else:
                answered = time.monotonic()
                if show:
                    self._show_stage(description)
                    self._show_log(rounds=1)
                if description["TrainingJobStatus"] not in RUNNING:
                    break
            if (now := time.monotonic()) >= deadline:
                raise TimeoutError(f"The job {self.name} has not ended. Wait again, or call stop().")
            time.sleep(min(0.5 + (now - began) / 30, _LONGEST_PAUSE_SECONDS, deadline - now))
        if show:
            time.sleep(_LATE_LINES_SECONDS if answered - began > 0.5 else 0)
            self._show_log(rounds=math.inf)

    def _show_stage(self, description: dict[str, Any]) -> None:
        latest = (description.get("SecondaryStatusTransitions") or [{}])[-1]
        name = description["SecondaryStatus"]
        stage = ": ".join(filter(None, (name, latest.get("Status") == name and latest.get("StatusMessage"))))
        if stage != self._stage:
            say(stage)
        self._stage = stage

    def _show_log(self, rounds: float) -> None:
        while self._logs and rounds > 0:
            try:
                show_log("".join(f"{line}\n" for line in self._logs.new_lines()))
            except AwsError as error:
                if error.code.startswith("AccessDenied"):
                    say(f"The job's log is not shown. {error}")
                    self._logs = None
                elif rounds > 1:
                    say(f"The end of the job's log may be missing. {error}")
                return
            rounds = 0 if self._logs.caught_up else rounds - 1

    def _failure(self, reason: str) -> str:
        """SageMaker keeps 1024 characters of the failure file. The trial has the whole traceback."""
        if (code := re.search(r"exit code:? (1[2-5]\d)\b", reason)) and int(code[1]) > 128 and "SIG" not in reason:
            reason += f" ({signal_name(int(code[1]) - 128)})"
        if self._trial is None:
            return reason
        with suppress(TensortapError):
            listings = keys.parse_index(self._trial.list(keys.INDEX))
            latest = {one.stream.rank: one for one in listings if one.stream.role == "host"}
            ends = [read_marker(self._trial, one.stream.end_key) for one in latest.values() if one.ended]
            if failed := sorted((end for end in ends if end["status"] == "failed"), key=lambda end: end["time"]):
                own = "\n".join(filter(None, (failed[0]["reason"], failed[0].get("detail"))))
                before, found, _ = reason.partition(failed[0]["reason"][:200])
                return before + own if found else f"{reason}\n{own}"
        return reason
