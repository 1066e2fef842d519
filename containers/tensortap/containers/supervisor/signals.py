"""Signals, caught so that they can be passed on to the job."""

from __future__ import annotations

import os
import signal
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from tensortap.core.errors import ConfigError


def _existing(*names: str) -> frozenset[int]:
    """Windows lacks most signals."""
    return frozenset(getattr(signal, name) for name in names if hasattr(signal, name))


STOPPING = _existing("SIGTERM", "SIGINT", "SIGHUP")
_PASSED_ON = STOPPING | _existing("SIGQUIT", "SIGUSR1", "SIGUSR2")
GRACE_VARIABLE = "TENSORTAP_STOP_GRACE"
TIMEOUT_VARIABLE = "TENSORTAP_RULE_TIMEOUT"

Signals = deque[int]


@contextmanager
def caught_signals() -> Iterator[Signals]:
    """A queue of the signals that arrive. One that is ignored, as under nohup, stays ignored for the script too."""
    caught: Signals = deque()
    previous = {
        number: signal.signal(number, lambda arrived, _frame: caught.append(arrived))
        for number in _PASSED_ON
        if number == signal.SIGTERM or signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield caught
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def has_stop_signal(signals: Signals) -> bool:
    """Looks at a copy, since a signal may arrive meanwhile."""
    return not STOPPING.isdisjoint(tuple(signals))


def grace_seconds() -> float:
    """The time that a script may take to end after SIGTERM. The default is SageMaker's."""
    return seconds_from(os.environ, GRACE_VARIABLE, 120)


def seconds_from(variables: Mapping[str, str], name: str, default: int) -> float:
    text = variables.get(name) or str(default)
    if not text.replace(".", "", 1).isdecimal():
        raise ConfigError(f"{name} is {text!r}. Set it to a number of seconds.")
    return float(text)


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def describe_exit(code: int, why_killed: str = "which may mean that memory ran out") -> str:
    """The end of a sentence. A negative code is a signal; shells and containers report one as 128 plus its number."""
    if code < 0:
        name = signal_name(-code)
        return f"was killed by {name}, {why_killed}" if name == "SIGKILL" else f"was killed by {name}"
    return f"exited with code {code}" + (f" ({signal_name(code - 128)})" if 128 < code < 160 else "")
