"""Finds in the end of a command's stderr why it failed."""

from __future__ import annotations

import re
import signal
from dataclasses import dataclass

from tensortap.core.peers import is_lost_peer

_DETAIL_CHARACTERS = 8000
_LAST_LINES = 20
_TRACEBACK = re.compile(r"^.*Traceback \(most recent call last\):$", re.MULTILINE)
_CHAINED = re.compile(r"(the following exception|another exception occurred):\s*$")
_TORCHRUN_REPORT = "torch.distributed.elastic.multiprocessing.errors.ChildFailedError"
_TORCHRUN_LOG = re.compile(r"^[IWE]\d{4} [\d:.]+ +\d+ \S*torch/distributed/.*\n?", re.MULTILINE)
_WORKER = re.compile(r"^  rank +: (\d+) .*\n  exitcode +: (-?\d+)", re.MULTILINE)
_RANK = re.compile(r"^\[rank\d+\]:.*\n?", re.MULTILINE)


@dataclass(frozen=True)
class Failure:
    """The cause of a command's failure.

    Attributes:
        code: The exit code of the process to blame, or minus the signal that killed it.
        detail: Its traceback, or else the last lines.
        rank: Its rank, if it is one of torchrun's workers.
        before: The last lines before its traceback.
    """

    code: int
    detail: str
    rank: int | None = None
    before: str = ""

    @property
    def exception(self) -> str:
        """The line that ends the traceback, such as `ValueError: x`."""
        _, *traceback = _TRACEBACK.split(self.detail)
        lines = traceback[-1].split("\n") if traceback else []
        return next((line[:500] for line in lines if line[:1].isalpha()), "")

    @property
    def is_torchrun_signal(self) -> bool:
        """torchrun ends with an exception after a signal, however well its workers took it."""
        return self.exception.startswith("torch.distributed.elastic.multiprocessing.api.SignalException")

    @property
    def lost_its_peer(self) -> bool:
        """Whether it is what happens to a worker when another has failed."""
        return is_lost_peer(self.exception) or (self.rank is not None and self.code == -signal.SIGTERM)


def find_failure(code: int, stderr: str) -> Failure:
    """torchrun ends with a traceback of its own and a list of failed workers, most of which only lost the first."""
    text = _as_shown(stderr)
    before, _, report = text.rpartition(_TORCHRUN_REPORT)
    listed = _WORKER.findall(report) if before else []
    if not listed:
        detail = _last_traceback(text)
        return Failure(code, detail, before=last_lines(text.removesuffix(detail)) if _starts(text) else "")
    printed = _TORCHRUN_LOG.sub("", before[: max(_starts(before), default=len(before))])
    first_observed = listed[-1]
    others = listed[:-1]
    workers = [_of_worker(int(rank), int(exit_code), printed) for rank, exit_code in (first_observed, *others)]
    return min(workers, key=lambda one: (one.lost_its_peer, one.code == -signal.SIGTERM))


def last_lines(output: str) -> str:
    return "\n".join(_as_shown(output).split("\n")[-_LAST_LINES:])[-_DETAIL_CHARACTERS:]


def _as_shown(output: str) -> str:
    """Of a progress bar, only its last state."""
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in output.split("\n")).strip()


def _of_worker(rank: int, code: int, printed: str) -> Failure:
    """One worker's failure. In a process group, PyTorch starts each line of a traceback with the rank."""
    own = re.findall(rf"\[rank{rank}\]: (.*)", printed)
    if own and code == -signal.SIGTERM:  # it had raised, and torchrun cut its exit short
        code = 1
    return Failure(code, _last_traceback("\n".join(own) or _RANK.sub("", printed).strip()), rank)


def _starts(text: str) -> list[int]:
    return [match.start() for match in _TRACEBACK.finditer(text) if not _CHAINED.search(text[: match.start()][-200:])]


def _last_traceback(text: str) -> str:
    """The last traceback and those chained to it, or else the last lines."""
    starts = _starts(text)
    return text[starts[-1] :][-_DETAIL_CHARACTERS:] if starts else last_lines(text)
