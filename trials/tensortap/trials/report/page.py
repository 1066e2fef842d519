"""The sections of the page, in order. Their text is in the HTML itself, and only the charts need its script."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from xml.etree.ElementTree import Element

from tensortap.trials.diff import Diff
from tensortap.trials.report.charts import marks_of
from tensortap.trials.report.comparison import comparison, parting_marks
from tensortap.trials.report.curves import loss_chart, metric_charts, rate_chart
from tensortap.trials.report.facts import fact_cards, steps_text
from tensortap.trials.report.figures import Figures
from tensortap.trials.report.markup import Child, element
from tensortap.trials.report.profile import profile_section
from tensortap.trials.report.resources import Resources, resource_charts
from tensortap.trials.report.run import Run
from tensortap.trials.report.tensors import survey
from tensortap.trials.report.verdict import badge, verdict

_HOW_TO_ZOOM = (
    "Drag across a chart to zoom, and double-click to zoom out. From the keyboard: Tab to a chart, then +, -, 0 and "
    "the arrow keys."
)


class Page:
    def __init__(self, runs: Sequence[Run], compared: Diff | None) -> None:
        self._runs = runs
        self._measured = [Resources(run) for run in runs]
        self.metadata = [run.trial.metadata for run in runs]
        self.title = " and ".join(run.trial.name for run in runs) + " · tensortap"
        self.figures = Figures()
        self.survey = survey(runs)
        self._marks = marks_of(runs)
        sections: dict[str, list[Child]] = {}
        if compared:
            sections["Comparison"] = comparison(compared, runs, self.figures)
            self._marks[:0] = parting_marks(compared)
        sections["Verdict"] = [part for run in runs for part in verdict(run, self.figures)]
        sections["Curves"] = self._curves()
        sections["Layers"] = self._layers()
        sections["Tensors"] = self._tensors()
        sections["Profile"] = profile_section(runs, self.figures)
        sections["Resources"] = self._resources()
        sections["Run"] = [element("div.cards", *fact_cards(self._measured))]
        self.body = body_of(list(map(_header, self._measured)), sections)

    def _curves(self) -> list[Child]:
        loss = loss_chart(self._runs, self._marks)
        rate = rate_chart(self._runs, self._marks)
        lacking = [chart.title.lower() for chart in (loss, rate) if not chart]
        return [
            self.figures.grid([loss, rate], "grid.leading"),
            self.figures.grid(metric_charts(self._runs)),
            _missing(lacking, "Not recorded: {}."),
        ]

    def _layers(self) -> list[Child]:
        heat = self.survey.heat
        rows = list(heat.values()) if len(self._runs) > 1 else [[one for maps in heat.values() for one in maps]]
        lacking = [topic.title.lower() for topic, maps in heat.items() if not maps]
        is_off = any(run.tensors and not run.trial.metadata.get("health_record") for run in self._runs)
        fix = " The health record has these: set health_record to true in the config." * is_off
        return [
            *(self.figures.grid(maps, "grid.pairs") for maps in rows),
            _missing(lacking, f"Not recorded: {{}}.{fix}"),
        ]

    def _tensors(self) -> list[Child]:
        if not self.survey.entries:
            return [element("p.missing", "There are none.")]
        search = element("input", type="search", placeholder="Search by name, kind or layer type", aria_label="Search")
        finder = element("div.finder", search, element("p.hint", role="status"), element("div.list", tabindex="-1"))
        return [element("div.browser", finder, element("div.detail"))]

    def _resources(self) -> list[Child]:
        charts = resource_charts(self._measured)
        lacking = [chart.title.partition(",")[0] for chart in charts if not chart]
        if all(one.usage for one in self._measured):
            why = "A short run has too few measurements, and GPU memory needs an NVIDIA GPU in use."
            why = "The run used no NVIDIA GPU, or its driver did not tell." if lacking == ["GPU memory"] else why
        else:
            why = "Trials of smdebug, of older versions and of runs that took no step have no measurements."
        return [self.figures.grid(charts), _missing(lacking, f"Not recorded: {{}}. {why}")]


def body_of(headers: Sequence[Element], sections: Mapping[str, Sequence[Child]]) -> Element:
    links = (element("a", name, href=f"#{name.lower()}") for name in sections)
    return element(
        "body",
        element("nav", element("div", element("b", "tensortap"), *links)),
        element(
            "main",
            *headers,
            element("p.hint.mouse", _HOW_TO_ZOOM),
            element("noscript", element("p.missing", "The charts need JavaScript. Open this file in a browser.")),
            *(element("section", element("h2", name), *parts, id=name.lower()) for name, parts in sections.items()),
        ),
    )


def _missing(names: Sequence[str], sentence: str) -> Element | None:
    return element("p.missing", sentence.format(", ".join(names))) if names else None


def _header(measured: Resources) -> Element:
    run = measured.run
    trial = measured.run.trial
    figures = {"Steps": steps_text(run), "Tensors": f"{len(run.tensors):,}"}
    figures |= {"Workers": f"{trial.num_workers:,}"} if trial.num_workers > 1 else {}
    tiles = (
        element("div", element("dt", name), element("dd", text))
        for name, text in (figures | measured.summary()).items()
    )
    title = element("h1", badge(run), trial.name, element(f"span.status.{trial.status}", trial.status))
    return element("header", title, element("dl", *tiles))
