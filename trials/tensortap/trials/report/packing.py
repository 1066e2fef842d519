"""Puts the page, the plotting library and the data into one file, under the limit of size."""

from __future__ import annotations

import base64
import dataclasses
import gzip
import json
import math
from collections.abc import Sequence
from importlib import resources
from typing import Any
from xml.etree.ElementTree import Element, tostring

import numpy as np

from tensortap.core.errors import ConfigError
from tensortap.trials.analysis.thinning import thin
from tensortap.trials.report.charts import Line
from tensortap.trials.report.markup import Cleaner, element
from tensortap.trials.report.page import Page
from tensortap.trials.report.sweep import SweepPage

#: Mail adds a third to an attachment.
MOST_BYTES = 7_400_000
_LONGEST_NAME = 400
#: The page may load nothing and send nothing.
_POLICY = "default-src 'unsafe-inline' 'unsafe-eval' data: blob:"
_SCRIPTS = ("draw.js", "zoom.js", "lines.js", "heat.js", "tensors.js", "page.js")


def pack(page: Page | SweepPage, plotly: str) -> bytes:
    """Data that is too large is thinned further, which keeps its spikes. Only then are tensors left out."""
    clean = Cleaner(*page.metadata)
    head = element(
        "head",
        element("meta", charset="utf-8"),
        element("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        element("link", rel="icon", href="data:,"),
        element("title", clean(page.title, _LONGEST_NAME)),
        element("style", _asset("page.css")),
    )
    body = clean.tree(page.body)
    notice = element("script", plotly[: plotly.find("*/") + 2])  # its copyright stays readable
    library = element("script", _compressed(plotly), type="application/gzip", id="library")
    body.extend([notice, library, data := element("script", type="application/gzip", id="data")])
    body.append(element("script", "\n".join(map(_asset, _SCRIPTS)), type="module"))
    document = element("html", head, body, lang="en")
    detail = 1.0
    room = MOST_BYTES - len(_serialized(document))
    while len(text := _encoded(page, _Encoder(clean, detail))) > room and detail > 1e-4:
        detail *= min(max(room / len(text), 0.1), 0.85)
    data.text = text
    return _serialized(document)


def _serialized(document: Element) -> bytes:
    return b"<!doctype html>\n" + tostring(document, "unicode", method="html").encode()


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath("assets").joinpath(name).read_text(encoding="utf-8")


def plotly_source() -> str:
    try:
        from plotly.offline import get_plotlyjs
    except ImportError:
        raise ConfigError("A report needs plotly, which this environment lacks. Run: pip install plotly") from None
    return str(get_plotlyjs())


def _compressed(text: str) -> str:
    return base64.b64encode(gzip.compress(text.encode(), 6, mtime=0)).decode()


def _encoded(page: Page | SweepPage, encode: _Encoder) -> str:
    survey = page.survey
    count = math.ceil(len(survey.entries) * min(1.0, 8 * encode.detail))
    figures_json, tensors_json = (
        ",".join(json.dumps(encode(one), separators=(",", ":"), allow_nan=False) for one in some)
        for some in (page.figures, survey.entries[:count])
    )
    return _compressed(f'{{"figures":[{figures_json}],"tensors":[{tensors_json}],"total":{survey.total}}}')


@dataclasses.dataclass(frozen=True)
class _Encoder:
    """To JSON's types. `detail` is the share of its buckets that each line keeps."""

    clean: Cleaner
    detail: float

    def __call__(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.clean(value, _LONGEST_NAME)
        if isinstance(value, float):
            return _rounded([value], 6)[0]
        if isinstance(value, Line):
            steps, values = thin(*value.series, max(int(value.buckets * self.detail), 1))
            numbers = {"strides": np.diff(steps, prepend=0).tolist(), "values": _rounded(values.tolist(), 6)}
            about = {"label": self(value.label), "run": value.run, "role": value.role, "rank": value.rank}
            return {**about, **numbers, "is_thinned": len(value.series.steps) > len(steps) or value.is_thinned}
        if isinstance(value, np.ndarray):
            return [_rounded(row, 3) for row in value.tolist()]
        if dataclasses.is_dataclass(value):
            return {name: self(member) for name, member in vars(value).items()}
        if isinstance(value, dict):
            return [[self(key), self(member)] for key, member in value.items()]
        return [self(member) for member in value] if isinstance(value, list | tuple) else value


def _rounded(values: Sequence[float], digits: int) -> list[float | str]:
    """JSON has no NaN or infinity. They become the strings that JavaScript's `Number` reads."""
    rounded = [float(f"{value:.{digits}g}") for value in values]
    return [value if math.isfinite(value) else json.dumps(value) for value in rounded]
