"""The members of DescribeTrainingJob that SageMaker works out itself, for a job on this machine."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping, Sequence
from datetime import datetime, timezone
from typing import Any

from tensortap.core.printed_metrics import MetricPatterns
from tensortap.sdk.inputs import without_none
from tensortap.sdk.plan import JobPlan

_MESSAGES = {
    "Training": "Training in progress.",
    "Stopping": "Stopping the training job.",
    "Completed": "Training job completed.",
    "Failed": "Training job failed.",
    "Stopped": "Training job stopped.",
}
_READ_BYTES = 1 << 20


class LogMetrics:
    """The last value of each of `metric_definitions` in a growing log, which is given as a file descriptor."""

    def __init__(self, definitions: Sequence[Mapping[str, str]] | None, log: int) -> None:
        self._patterns = MetricPatterns(definitions) if definitions else None
        self._log = log
        self._read = 0
        self._unfinished = b""
        self._latest: dict[str, dict[str, Any]] = {}

    def final_values(self, has_ended: bool) -> list[dict[str, Any]]:
        """`FinalMetricDataList`. A value's `Timestamp` is when the log was last written before the value was read."""
        if self._patterns is None:
            return []
        time = datetime.fromtimestamp(os.fstat(self._log).st_mtime, timezone.utc)
        while data := os.pread(self._log, _READ_BYTES, self._read):
            self._read += len(data)
            *lines, rest = re.split(rb"[\r\n]", self._unfinished + data)
            self._unfinished = rest[-_READ_BYTES:]
            self._note(self._patterns, lines, time)
        if has_ended:
            self._note(self._patterns, [self._unfinished], time)
        return list(self._latest.values())

    def _note(self, patterns: MetricPatterns, lines: list[bytes], time: datetime) -> None:
        for line in lines:
            for name, value in patterns.find(line.decode(errors="replace")):
                self._latest[name] = {"MetricName": name, "Value": value, "Timestamp": time}


def platform_members(
    plan: JobPlan, status: str, created: datetime, ended: datetime | None, metrics: LogMetrics
) -> dict[str, Any]:
    stage = "Training" if status == "InProgress" else status
    starts = {"Training": created, stage: ended or created}
    transitions = [{"Status": one, "StartTime": time, "StatusMessage": _MESSAGES[one]} for one, time in starts.items()]
    return without_none(
        TrainingJobArn=f"local:{plan.name}",
        SecondaryStatus=stage,
        SecondaryStatusTransitions=transitions,
        OutputDataConfig={"S3OutputPath": plan.root_of(plan.output)},
        DebugHookConfig=debug_hook_config(plan),
        FinalMetricDataList=metrics.final_values(ended is not None) or None,
        LastModifiedTime=ended or created,
        TrainingTimeInSeconds=ended and math.ceil((ended - created).total_seconds()),
    )


def debug_hook_config(plan: JobPlan) -> dict[str, Any] | None:
    """Notebooks work out the trial's path from this member."""
    if not plan.trial:
        return None
    settings = {key: (plan.debug or {}).get(key) for key in ("HookParameters", "CollectionConfigurations")}
    return without_none(S3OutputPath=plan.root_of(plan.trial), **settings)
