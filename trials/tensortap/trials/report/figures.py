"""The places in the page where charts are drawn."""

from __future__ import annotations

from collections.abc import Iterable
from xml.etree.ElementTree import Element

from tensortap.trials.report.charts import Chart
from tensortap.trials.report.heat import Heat
from tensortap.trials.report.markup import element
from tensortap.trials.report.pictures import Picture


class Figures(list[Chart | Heat]):
    """The page's script draws each into the element that has its number."""

    def place(self, figure: Chart | Heat | Picture) -> Element:
        if isinstance(figure, Picture):
            return figure.drawn()
        self.append(figure)
        return element("figure", data_figure=str(len(self) - 1))

    def grid(self, figures: Iterable[Chart | Heat | Picture], style: str = "grid") -> Element | None:
        """A grid of the charts that have something to draw."""
        placed = [self.place(figure) for figure in figures if figure]
        return element(f"div.{style}", *placed) if placed else None
