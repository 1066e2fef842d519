"""A started job, whatever the back end."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

from tensortap.core.errors import TensortapError
from tensortap.sdk.plan import JobPlan


class JobFailed(TensortapError, RuntimeError):
    """The job ended as Failed. The message holds the script's traceback."""


class TrainingJob(ABC):
    def __init__(self, plan: JobPlan) -> None:
        self._plan = plan
        self.name = self.job_name = plan.name

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """In the shape of SageMaker's DescribeTrainingJob.

        `TrainingJobStatus` is InProgress, Stopping, Completed, Failed or Stopped.
        """

    def rule_job_summary(self) -> list[dict[str, Any]]:
        """For each rule, in order: its `RuleConfigurationName`, `RuleEvaluationStatus`, `StatusDetails` and so on."""
        return list(self.describe().get("DebugRuleEvaluationStatuses", ()))

    @abstractmethod
    def stop(self) -> None:
        """Sends the script SIGTERM, and returns at once. A job that has ended is left as it is."""

    @abstractmethod
    def wait(self, logs: bool | str = True, timeout: float | None = None) -> None:
        """Waits for the end, which `max_run` bounds, and prints the log meanwhile. Ctrl-C stops the job.

        Raises `JobFailed`, or `TimeoutError` after `timeout` seconds, in which case the job goes on.
        """
