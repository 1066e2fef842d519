"""How a trial and a tensor show at a prompt and in a notebook. Showing one never raises for want of its files."""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence
from typing import Any

from tensortap.core.errors import TensortapError
from tensortap.trials import facts
from tensortap.trials.analysis.losses import loss_facts
from tensortap.trials.reader.tensor import TensorReader
from tensortap.trials.reader.trial import TrialReader
from tensortap.trials.text import printable

_MOST_ROWS = 200


def trial_repr(trial: TrialReader) -> str:
    try:
        steps = facts.counts_text(facts.step_counts(trial)) or "no"
        about = f"{trial.status}, {steps} steps, {len(trial.tensor_names())} tensors"
    except (TensortapError, OSError) as error:
        about = f"unreadable: {printable(str(error))}"
    return f"<Trial {trial.path!r}: {about}>"


def tensor_repr(trial: TrialReader, tensor: TensorReader) -> str:
    try:
        found = facts.tensor_facts(trial, tensor.name)
        shape = "" if found["shape"] is None else f" {found['shape']}"
        steps = facts.counts_text(found["saved_steps"])
        about = f"{found['kind']}, {found['dtype']}{shape}, {_holds(tensor)} at {steps} steps"
    except (TensortapError, OSError) as error:
        about = f"unreadable: {error}"
    return f"<Tensor {tensor.name!r}: {printable(about)}>"


def trial_html(trial: TrialReader) -> str | None:
    """A trial's tables for a notebook, or None to leave it to `repr`. Only the losses are read."""
    try:
        found = facts.trial_facts(trial)
        tensors = sorted(map(trial.tensor, trial.tensor_names()), key=lambda tensor: tensor.info.order)
        rows = [(one.name, one.info.kind.value, one.info.layer_type, _holds(one)) for one in tensors[:_MOST_ROWS]]
        parts = [html_table((), facts.summary_rows(trial.with_health_record(), found))]
        losses = loss_facts(trial)
    except (TensortapError, OSError):
        return None
    if losses:
        parts.append(html_table(facts.LOSS_HEADERS, [list(loss.values()) for loss in losses[:_MOST_ROWS]]))
    if rows:
        title = "Tensors" if len(rows) == len(tensors) else f"The first {len(rows)} tensors; tensor_names() has all"
        parts.append(
            f"<details><summary>{title}</summary>{html_table(('name', 'kind', 'layer', 'holds'), rows)}</details>"
        )
    return html_block(parts)


def html_block(parts: Iterable[str]) -> str:
    """Wraps HTML for a notebook. The classes keep MathJax from reading what lies between two dollar signs."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def html_text(value: Any) -> str:
    """A value as HTML that shows it as text."""
    text = "" if value is None else f"{value:.5g}" if isinstance(value, float) else printable(str(value))
    # JupyterLab looks for mathematics whatever the class, but not in code.
    return f"<code>{html.escape(text)}</code>" if {"$", "\\"} & set(text) else html.escape(text)


def _holds(tensor: TensorReader) -> str:
    return "values" if tensor.has_values else "statistics" if tensor.statistics else "shape"


def html_table(headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """An HTML table. With no `headers`, each row's first cell is its header."""
    head = "".join(_cell("th", header) for header in headers)
    lines = (
        _cell("td" if headers else "th", first) + "".join(_cell("td", one) for one in rest) for first, *rest in rows
    )
    body = "".join(f"<tr>{line}</tr>" for line in lines)
    return f"<table>{head and f'<thead><tr>{head}</tr></thead>'}<tbody>{body}</tbody></table>"


def _cell(tag: str, value: Any) -> str:
    return f'<{tag} style="text-align: left">{html_text(value)}</{tag}>'
