"""The metrics that a config's `MetricDefinitions` find in what the script prints."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable
from contextlib import ExitStack

from tensortap.core import environment
from tensortap.core.config import read_document
from tensortap.core.printed_metrics import DEFINITIONS, MetricPatterns
from tensortap.injector.session import Session
from tensortap.injector.trackers.base import Tap

_LONGEST_LINE = 1 << 16


def attach(session: Session, module: str) -> ExitStack:
    path = os.environ.get(environment.CONFIG, "")
    definitions = os.path.isfile(path) and read_document(path).get(DEFINITIONS)
    if not definitions:
        return ExitStack()
    patterns = MetricPatterns(definitions)
    tap = Tap(session, "stdout and stderr")
    with tap.undo:
        # Each stream stays the same object, since the script and its loggers may hold it already.
        for stream in {id(one): one for one in (sys.stdout, sys.stderr) if hasattr(one, "__dict__")}.values():
            if "write" not in vars(stream):
                vars(stream)["write"] = stream.write
                tap.undo.callback(vars(stream).pop, "write", None)
            tap.after(stream, "write", _line_reader(patterns, tap))
        return tap.undo.pop_all()


def _line_reader(patterns: MetricPatterns, tap: Tap) -> Callable[[str], None]:
    unfinished = ""

    def read_lines(text: str) -> None:
        nonlocal unfinished
        *lines, rest = re.split(r"[\r\n]", unfinished + text)
        unfinished = rest[-_LONGEST_LINE:]
        for line in lines:
            tap.log(dict(patterns.find(line)))

    return read_lines
