from __future__ import annotations

import math
import signal
import sys
from typing import Annotated

import typer

from tensortap.containers.messages import say
from tensortap.core.errors import ConfigError
from tensortap.sdk import verdict
from tensortap.sdk.cli.output import one_line

_SHORTEST_INTERVAL = 0.1
_LONGEST_INTERVAL = 3600


def watch(
    path: Annotated[str, typer.Argument(metavar="TRIAL", help="The trial's folder or s3:// path.")],
    interval: Annotated[float, typer.Option(help="Seconds between polls of the trial.")] = 2.0,
    timeout: Annotated[float, typer.Option(help="Seconds to wait for a trial to begin, or to be readable.")] = 600.0,
    attempt: Annotated[
        int | None, typer.Option(metavar="N", help="Only this attempt, from 0. Default: follow on to each new one.")
    ] = None,
) -> None:
    """Follow a running job, and end with its verdict. Exits with 1 on a problem, or if the job failed or was lost."""
    if not _SHORTEST_INTERVAL <= interval <= _LONGEST_INTERVAL:
        raise ConfigError(f"--interval is {interval:g}. Use {_SHORTEST_INTERVAL} to {_LONGEST_INTERVAL} seconds.")
    if not 0 <= timeout < math.inf:
        raise ConfigError(f"--timeout is {timeout:g}. Use a number of seconds, or 0 not to wait.")
    try:
        code = _follow(path, interval, timeout, attempt)
    except KeyboardInterrupt:
        say("Stopped watching. The job is not affected.")
        code = 128 + signal.SIGINT
    raise typer.Exit(code)


def _follow(path: str, interval: float, timeout: float, attempt: int | None) -> int:
    from tensortap.sdk.cli.watching.loop import Watcher, wait_for_trial
    from tensortap.sdk.cli.watching.screen import open_screen
    from tensortap.trials.facts import shown_reason

    with open_screen() as screen:
        trial = wait_for_trial(path, timeout, screen, -1 if attempt is None else attempt)
        diagnosis = Watcher(trial, screen, interval, timeout).follow()
    ending = {"lost": "was lost", "stopped": "was stopped"}.get(trial.status, trial.status)
    print(f"\nThe job {ending}. {one_line(shown_reason(trial))}".rstrip())
    verdicts = (
        verdict.launch_verdicts(trial, diagnosis) if attempt is None else [verdict.AttemptVerdict(trial, diagnosis)]
    )
    print(*verdict.verdict_lines(verdicts, verdict.terminal_width(sys.stdout.isatty())), sep="\n")
    is_clean = all(one.diagnosis.ok for one in verdicts)
    return 0 if is_clean and trial.status in ("completed", "stopped") else 1
