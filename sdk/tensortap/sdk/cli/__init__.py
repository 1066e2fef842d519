"""The `tensortap` command. Each subcommand is a module, and imports what is slow only when it runs."""

from __future__ import annotations

import sys

import typer

from tensortap.containers.messages import say
from tensortap.core.errors import TensortapError
from tensortap.sdk.cli import build, compare, diagnose, diff, export, ls, profile, report, run, show, sync, watch

_app = typer.Typer(
    help="A flight recorder for model training that needs no change to the script.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
# Our options end at the script's name. All that follows is the script's.
_app.command(context_settings={"allow_interspersed_args": False})(run.run)
_app.command()(ls.ls)
_app.command()(show.show)
_app.command()(watch.watch)
_app.command()(diagnose.diagnose)
_app.command()(profile.profile)
_app.command()(diff.diff)
_app.command()(compare.compare)
_app.command()(report.report)
_app.command()(export.export)
_app.command()(sync.sync)
_app.command()(build.build)


@_app.command(hidden=True)
def train() -> None:
    """Run the job that /opt/ml describes. This is an image's entry point."""
    from tensortap.containers import entry

    raise typer.Exit(entry.main(["train"]))


@_app.command(hidden=True)
def supervise(folder: str) -> None:
    """Run what `tensortap run --image` has planned in a folder."""
    from tensortap.containers import entry

    raise typer.Exit(entry.main(["supervise", folder]))


def main() -> None:
    try:
        _app(prog_name="tensortap")
    except (TensortapError, OSError) as error:
        say(str(error))
        sys.exit(2)
