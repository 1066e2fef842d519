"""Scripts that check their own trial, since what matters is what a process can read of it before it ends."""

import os
import textwrap
from pathlib import Path

from tests.frameworks.running import run
from tests.support import REPOSITORY

SCRIPTS = Path(__file__).with_name("scripts")


def run_in(extra, *arguments, cwd, **variables):
    """Runs a script in a framework's own environment, with this checkout's smdebug."""
    source = os.pathsep.join(str(REPOSITORY / part) for part in ("core", "injector", "trials", "compat"))
    return run(extra, *arguments, cwd=cwd, PYTHONPATH=source, **variables)


def check(runner, text, said=(), **options):
    """Runs a script that has the names of scripts/parts.py. `said` has a piece of each warning that is expected."""
    ran = runner.source(
        f"sys.path.insert(0, {str(SCRIPTS)!r})\nfrom parts import *\n{textwrap.dedent(text)}", **options
    )
    assert len(ran.said) == len(said), ran.said
    assert all(piece in line for piece, line in zip(said, ran.said, strict=True)), ran.said
    return ran
