"""Our messages to the user.

They go straight to stderr: a script may turn warnings into errors, or send its logging to stdout.
"""

import sys
from contextlib import suppress

from tensortap.core.terminal import message_line

#: While a notebook's cells are recorded, the verdict under each says all that matters.
is_quiet = False


def say(message: str) -> None:
    if is_quiet:
        return
    with suppress(OSError, ValueError, AttributeError, RuntimeError):
        sys.stderr.write(f"{message_line(message)}\n")
        sys.stderr.flush()
