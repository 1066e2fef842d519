"""A job's log, from CloudWatch."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from tensortap.sdk.backends.sagemaker.aws import Aws, AwsError
from tensortap.sdk.inputs import without_none

_GROUP = "/aws/sagemaker/TrainingJobs"
#: In one round, so that a host that never pauses holds up neither the others nor the job's status.
_MOST_PAGES = 20


class _Position(NamedTuple):
    """A place in a stream: CloudWatch's token, which counts from the time `since`, and the last line's time."""

    token: str | None = None
    since: int = 0
    latest: int = -1


class Logs:
    """A job's log. Each host has a stream named JOB/HOST-TIME, and a new one when a spot job restarts."""

    def __init__(self, aws: Aws, job_name: str, several_hosts: bool) -> None:
        self._aws = aws
        self._prefix = f"{job_name}/"
        self._several_hosts = several_hosts
        self._positions: dict[str, _Position] = {}
        self.caught_up = False

    def new_lines(self) -> list[str]:
        """The new lines, in time order. If it raises, the next call returns those lines too."""
        positions = dict(self._positions)
        events = []
        caught_up = True
        for stream in self._streams():
            host = f"[{stream.removeprefix(self._prefix).rpartition('-')[0]}] " * self._several_hosts
            for _ in range(_MOST_PAGES):
                before = positions.get(stream, _Position())
                page, positions[stream] = self._page(stream, before)
                events += [(event["timestamp"], host + event["message"]) for event in page]
                if positions[stream].token == before.token:  # an empty page does not mean the end; this does
                    break
            else:
                caught_up = False
        self._positions = positions
        self.caught_up = caught_up
        return [line for _, line in sorted(events, key=lambda event: event[0])]

    def _page(self, stream: str, position: _Position) -> tuple[list[Any], _Position]:
        """The next events, and the position after them."""
        request = {"logStreamName": stream, "startTime": position.since, **without_none(nextToken=position.token)}
        try:
            page = self._aws.call("logs", "get_log_events", logGroupName=_GROUP, startFromHead=True, **request)
        except AwsError as error:
            if error.code != "InvalidParameterException" or position.token is None:
                raise
            # A token expires when its stream has been silent for a day.
            return [], position._replace(token=None, since=position.latest + 1)
        latest = max((event["timestamp"] for event in page["events"]), default=position.latest)
        return page["events"], position._replace(token=page["nextForwardToken"], latest=latest)

    def _streams(self) -> Iterator[str]:
        position: dict[str, str] | None = {}
        while position is not None:
            try:
                page = self._aws.call(
                    "logs", "describe_log_streams", logGroupName=_GROUP, logStreamNamePrefix=self._prefix, **position
                )
            except AwsError as error:
                if error.code == "ResourceNotFoundException":  # the account's first job has yet to print
                    return
                raise
            yield from (stream["logStreamName"] for stream in page["logStreams"])
            position = {"nextToken": page["nextToken"]} if page.get("nextToken") else None
