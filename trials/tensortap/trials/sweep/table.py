"""A sweep as a table: for a terminal, a notebook, pandas and JSON."""

from __future__ import annotations

import dataclasses
import json
import posixpath
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tensortap.trials.display import html_block, html_table, html_text
from tensortap.trials.results import telling_metrics
from tensortap.trials.sweep.rows import Row
from tensortap.trials.sweep.settings import differing
from tensortap.trials.text import printable
from tensortap.trials.words import counted, duration, listed, size_text

if TYPE_CHECKING:
    import pandas as pd

#: A table for people has this many settings and metrics. JSON and the DataFrame have all.
_MOST_SETTINGS = 8
_MOST_METRICS = 5
_LONGEST_SETTING = 32
_HIDDEN = "[redacted"


@dataclass(frozen=True, repr=False)
class Sweep:
    """Runs side by side. Get one from `compare`.

    Attributes:
        rows: Best first.
        by: What they are ranked by.
        ascending: Whether the lowest is first.
    """

    rows: tuple[Row, ...]
    by: str
    ascending: bool

    def to_json(self) -> dict[str, Any]:
        return {"by": self.by, "ascending": self.ascending, "trials": [row.to_json() for row in self.rows]}

    def to_pandas(self) -> pd.DataFrame:
        """A row for each run, best first, with a column for each setting that differs and for each metric."""
        import pandas as pd  # it takes a while to import

        records = []
        for row in self.rows:
            own = row.to_json()
            flat = {name: own.pop(name) for name in ("name", "path", "attempt")}
            settings = own.pop("settings")
            metrics = own.pop("metrics")
            del own["findings"]
            flat |= settings | own
            flat |= {f"metric {name}" if name in flat else name: value for name, value in metrics.items()}
            records.append(flat)
        return pd.DataFrame(records)

    @property
    def metric_names(self) -> list[str]:
        """The metrics that are worth a column or a chart. The one that ranks the runs comes first."""
        names = [name for row in self.rows for name in row.results.metrics]
        first = [self.by] * (self.by in names and self.by not in ("loss", "eval_loss"))
        return list(dict.fromkeys([*first, *telling_metrics(names)]))

    def table(self) -> tuple[list[str], list[list[str]]]:
        """The headers and the cells, as text. A column that no run has a value for is left out."""
        results = [row.results for row in self.rows]
        statuses = [row.status for row in self.rows]
        columns = [
            ("trial", [row.name for row in self.rows]),
            *((name, [_setting(row.settings[name]) for row in self.rows]) for name in self._shown_settings),
            ("eval_loss", [_number(one.eval_loss) for one in results]),
            ("loss", [_number(one.loss) for one in results]),
            *(
                (name, [_number(one.metrics.get(name)) for one in results])
                for name in self.metric_names[:_MOST_METRICS]
            ),
            ("steps", ["" if row.steps is None else f"{row.steps:,}" for row in self.rows]),
            ("step_time", [duration(one.step_time) if one.step_time else "" for one in results]),
            ("memory", [size_text(one.memory) if one.memory else "" for one in results]),
            ("gpu_memory", [size_text(one.gpu_memory) if one.gpu_memory else "" for one in results]),
            ("status", statuses if set(statuses) != {"completed"} else []),
            ("verdict", [row.verdict for row in self.rows]),
        ]
        kept = [(header, cells) for header, cells in columns if any(cells)]
        return [header for header, _ in kept], [list(row) for row in zip(*(cells for _, cells in kept), strict=True)]

    def notes(self) -> list[str]:
        """Sentences on the order, and on what the table leaves out."""
        notes = [f"{counted(len(self.rows), 'run')} by {self.by}, {'lowest' if self.ascending else 'highest'} first."]
        if len(self.rows) > 1 and not self.rows[0].settings:
            notes.append("No recorded setting differs.")
        if any(_HIDDEN in str(row.settings[name]) for row in self.rows for name in self._shown_settings):
            notes.append(
                "A value that could be a secret is hidden. To record it, list it in the config's keep_arguments."
            )
        settings = [name for name in self.rows[0].settings if name not in self._shown_settings]
        metrics = self.metric_names[_MOST_METRICS:]
        if settings or metrics:
            notes.append(f"Also in --json and to_pandas(): {listed([*settings, *metrics])}.")
        return notes + [f"{row.name} cannot be read: {row.error}" for row in self.rows if row.error]

    @property
    def _shown_settings(self) -> list[str]:
        """One that is hidden as a secret and differs in every run, such as an output folder, tells nothing."""

        def is_opaque(name: str) -> bool:
            texts = {str(row.settings[name]) for row in self.rows}
            return len(texts) == len(self.rows) > 2 and all(_HIDDEN in text for text in texts)

        names = [name for name in self.rows[0].settings if name == self.by or not is_opaque(name)]
        return sorted(names, key=lambda name: name != self.by)[:_MOST_SETTINGS]

    def __repr__(self) -> str:
        headers, rows = self.table()
        lines = [[printable(cell.replace("\n", " ")) for cell in row] for row in (headers, *rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        texts = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
        return "\n".join([*texts, *map(printable, self.notes())])

    def _repr_html_(self) -> str:
        notes = "".join(f"<p>{html_text(note)}</p>" for note in self.notes())
        return html_block(html_table(*self.table()) + notes)


def side_by_side(rows: Sequence[Row]) -> list[Row]:
    """The rows with their names, and the settings in which they differ."""
    columns = differing([row.sections for row in rows])
    return [
        dataclasses.replace(row, name=name, settings={label: values[place] for label, values in columns.items()})
        for place, (row, name) in enumerate(zip(rows, _names(rows), strict=True))
    ]


def _names(rows: Sequence[Row]) -> list[str]:
    """Each path, less the folders at its start and its end that all have."""
    counts = Counter(row.path for row in rows)
    if len(counts) == 1:
        short = {path: posixpath.basename(path) for path in counts}
    else:
        parts = [path.split("/") for path in counts]
        shortest = min(map(len, parts))
        start = min(len(posixpath.commonprefix(parts)), shortest - 1)
        end = min(len(posixpath.commonprefix([one[::-1] for one in parts])), shortest - start - 1)
        short = {path: "/".join(one[start : len(one) - end]) for path, one in zip(counts, parts, strict=True)}
    return [short[row.path] + f" (attempt {row.attempt})" * (counts[row.path] > 1) for row in rows]


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.4g}"


def _setting(value: Any) -> str:
    if value is None:
        return "-"
    text = f"{value:.6g}" if isinstance(value, float) else value if isinstance(value, str) else json.dumps(value)
    return text if len(text) <= _LONGEST_SETTING else f"…{text[1 - _LONGEST_SETTING :]}"
