"""A started job, whatever the back end."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from datetime import datetime, timezone
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from tensortap.core import launched
from tensortap.core.config import RuleSpec
from tensortap.core.errors import TensortapError
from tensortap.core.terminal import printable
from tensortap.sdk.plan import JobPlan

RUNNING = ("InProgress", "Stopping")
_known_jobs: WeakValueDictionary[str, TrainingJob] = WeakValueDictionary()


class JobFailed(TensortapError, RuntimeError):
    """The job ended as Failed. The message holds the script's traceback."""

    def __str__(self) -> str:
        return printable(super().__str__(), keep="\n\t")


def show_log(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)


class TrainingJob(ABC):
    def __init__(self, plan: JobPlan) -> None:
        self._plan = plan
        self.name = self.job_name = plan.name
        _known_jobs[plan.name] = self
        if plan.trial:
            launched.expect(plan.trial, partial(_is_known_to_run, plan.name))

    @property
    def model_data(self) -> str:
        return self._plan.model_data

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """The job's state, in the form of SageMaker's DescribeTrainingJob.

        `TrainingJobStatus` is InProgress, Stopping, Completed, Failed or Stopped.
        """

    def rule_job_summary(self) -> list[dict[str, Any]]:
        """Each rule's `RuleConfigurationName`, `RuleEvaluationStatus`, `StatusDetails` and so on, in order."""
        return list(self.describe().get("DebugRuleEvaluationStatuses", ()))

    @abstractmethod
    def stop(self) -> None:
        """Sends the script SIGTERM, and returns at once. A job that has ended is left as it is."""

    @abstractmethod
    def wait(self, logs: bool | str = True, timeout: float | None = None) -> None:
        """Waits for the end, which `max_run` bounds, and prints the log meanwhile. Ctrl-C stops a local job.

        Raises `JobFailed`, or `TimeoutError` after `timeout` seconds, in which case the job goes on.
        """


def find_known_job(name: str) -> TrainingJob | None:
    """A job that this process has started or attached to, and still refers to."""
    return _known_jobs.get(name)


def _is_known_to_run(name: str) -> bool:
    job = find_known_job(name)
    return job is not None and job.describe()["TrainingJobStatus"] in RUNNING


def rule_statuses(
    rules: Sequence[RuleSpec], results: Sequence[Mapping[str, Any]], job_status: str, created: datetime, arn: str
) -> list[dict[str, Any]]:
    """The status of each rule in SageMaker's form, from the `results` that the supervisor has reported so far."""
    by_name = {result["name"]: result for result in results}
    statuses = []
    for spec in rules:
        result = by_name.get(spec.name, {})
        status = result.get("status", "InProgress")
        details = result.get("details", "")
        if status == "InProgress" and job_status == "Stopping":
            status = "Stopping"
        elif status == "InProgress" and job_status != "InProgress":
            status = "Stopped" if job_status == "Stopped" else "Error"
            details = "The job ended before the rule did."
        statuses.append(
            {
                "RuleConfigurationName": spec.name,
                "RuleEvaluationJobArn": f"{arn}/{spec.name}",
                "RuleEvaluationStatus": status,
                "StatusDetails": details,
                "LastModifiedTime": datetime.fromtimestamp(result["time"], timezone.utc) if result else created,
            }
        )
    return statuses
