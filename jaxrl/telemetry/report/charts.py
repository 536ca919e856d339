"""Turns series into the lines and bars that the page draws."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NotRequired, TypedDict

from jaxrl.telemetry.report.run import Run, Series


class Curve(TypedDict):
    """One line of a chart, as `charts.js` reads it."""

    label: str
    colour: int
    points: list[list[float]]  # [x, y], or [x, y, low, high]
    dash: NotRequired[int]
    faint: NotRequired[bool]
    intervals: NotRequired[bool]  # draws low and high as bars, not as a band
    shape: NotRequired[int]  # of its marks


class LineChart(TypedDict):
    title: str
    caption: str
    unit: str
    lines: list[Curve]
    x: str  # the title of that axis
    end: float  # which the axis reaches at least


class Bar(TypedDict):
    run: Run
    share: float  # of the longest bar
    text: str


class BarChart(TypedDict):
    title: str
    bars: dict[str, list[Bar]]  # by phase


Chart = LineChart | BarChart


@dataclass
class Charts:
    """Makes the charts of some runs of one kind, and remembers which keys they have shown.

    A chart with nothing to draw is None.
    """

    runs: Sequence[Run]
    x_title: str
    points: int  # the most of a line
    shown: set[str] = field(default_factory=set)

    def logged(self) -> list[str]:
        """Returns the keys that have a value in any run."""
        return sorted({key for run in self.runs for key, series in run.series.items() if series})

    def lines(
        self, title: str, keys: str | Mapping[str, str], unit: str = "", *, peak: bool = False
    ) -> LineChart | None:
        """Draws one key, or several that `keys` maps to their labels.

        With several runs, colours tell the runs apart and dashes the keys. With one, colours tell the keys apart.
        """
        labels = {keys: ""} if isinstance(keys, str) else keys
        several_runs = len(self.runs) > 1
        self.shown |= set(labels)
        lines = [
            Curve(
                label=" · ".join(filter(None, (self._name(run), label))) or title,
                colour=run.colour if several_runs or len(labels) == 1 else index,
                dash=index if several_runs else 0,
                points=self.thin(run.series[key], peak=peak),
            )
            for run in self.runs
            for index, (key, label) in enumerate(labels.items())
            if run.series[key]
        ]
        return self.chart(title, lines, unit, ", ".join(key for key in labels if key != title))

    def by_part(
        self, title: str, run: Run, parts: Mapping[str, Series], unit: str, *, peak: bool = False
    ) -> LineChart | None:
        """Draws a line for each part of one run: a phase or a task."""
        lines = [
            Curve(label=part, colour=index, points=self.thin(series, peak=peak))
            for index, (part, series) in enumerate(parts.items())
            if series
        ]
        return self.chart(title, lines, unit, self._name(run))

    def chart(self, title: str, lines: list[Curve], unit: str, caption: str) -> LineChart | None:
        if not lines:
            return None
        # Every axis runs to the last step, so that a metric that turned null is seen to stop.
        end = max(run.last_step or 0 for run in self.runs)
        return LineChart(title=title, caption=caption, unit=unit, lines=lines, x=self.x_title, end=end)

    def bars(
        self, title: str, values: Sequence[Mapping[str, float]], text: Callable[[float, float], str]
    ) -> BarChart | None:
        """Draws each run's figure by phase. `text` labels a bar, given its figure and the sum of that run's."""
        longest = max((value for each in values for value in each.values()), default=0) or 1
        rows = {
            phase: [
                Bar(run=run, share=each[phase] / longest, text=text(each[phase], sum(each.values())))
                for run, each in zip(self.runs, values, strict=True)
                if phase in each
            ]
            for phase in dict.fromkeys(phase for each in values for phase in each)
        }
        return BarChart(title=title, bars=rows) if rows else None

    def thin(self, series: Series, *, peak: bool = False) -> list[list[float]]:
        """Returns a series as [step, value] points.

        A long one is cut into stretches. Each gives [last step, mean or peak, least, most], so that no spike is lost.
        """
        if len(series) <= self.points:
            return [[step, *rounded([value])] for step, value in series]
        width = math.ceil(len(series) / self.points)
        points = []
        for start in range(0, len(series), width):
            values = series.values[start : start + width]
            middle = max(values) if peak else sum(values) / len(values)
            points.append([series.steps[start + len(values) - 1], *rounded([middle, min(values), max(values)])])
        return points

    def _name(self, run: Run) -> str:
        """Returns the run's name, where there are others to tell it from."""
        return run.name if len(self.runs) > 1 else ""


def rounded(values: Iterable[float]) -> list[float]:
    """Keeps six significant digits, which shortens the page."""
    return [float(f"{value:.6g}") for value in values]
