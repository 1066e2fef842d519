"""Progress on a terminal, where it is redrawn in place, or as plain lines for a pipe or a log."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from rich.live import Live
from rich.table import Table
from rich.text import Text

from tensortap.sdk.cli.output import console, one_line
from tensortap.sdk.cli.watching.progress import Progress
from tensortap.sdk.verdict import terminal_width

#: A running job with no new step is said to be so after this long, and in plain lines again each time that passes.
_QUIET_SECONDS = 60


class Screen:
    def __init__(self, live: Live | None) -> None:
        self._live = live
        self._shown: tuple[str, int, int, str] = "", -1, 0, ""
        self._moved_at = time.monotonic()

    @property
    def width(self) -> int:
        return terminal_width(sys.stdout.isatty())

    def say(self, lines: Iterable[str]) -> None:
        """Lines that stay."""
        for line in map(one_line, lines):
            if self._live:
                self._live.console.print(line, soft_wrap=True)
            else:
                print(line, flush=True)

    def show(self, progress: Progress) -> None:
        if progress.steps != self._shown[1]:
            self._moved_at = time.monotonic()
        quiet = int(time.monotonic() - self._moved_at) * (progress.status == "running")
        status = progress.status + f" (no new step for {quiet} s)" * (quiet >= _QUIET_SECONDS)
        before = self._shown
        self._shown = (progress.status, progress.steps, quiet // _QUIET_SECONDS, progress.rows[0].text)
        if self._live:
            table = Table.grid(padding=(0, 2))
            has_bars = not self._live.console.options.ascii_only
            table.add_row(Text("status", "bold"), Text(status))
            for row in progress.rows:
                table.add_row(Text(one_line(row.label), "bold"), Text(row.text), Text(row.spark * has_bars))
            self._live.update(table, refresh=True)
        elif before != self._shown:
            self.say([f"{status}: {', '.join(f'{row.label} {row.text}' for row in progress.rows)}"])


@contextmanager
def open_screen() -> Iterator[Screen]:
    """On a terminal, the last progress stays."""
    terminal = console()
    if sys.stdout.isatty() and terminal.is_interactive:
        with Live(console=terminal, auto_refresh=False) as live:
            terminal.show_cursor()  # or a signal that ends us at once would leave the terminal without it
            yield Screen(live)
    else:
        yield Screen(None)
