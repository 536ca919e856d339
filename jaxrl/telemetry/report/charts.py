"""Turns series into the lines and bars that the page draws."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NotRequired, TypedDict

from jaxrl.telemetry.report.run import Run, Series

Span = tuple[float, float, int]  # of some steps: the first, the last, and how many they are


class Curve(TypedDict):
    """One line of a chart, as `charts.js` reads it."""

    run: int  # its index
    label: str
    colour: int
    points: list[list[float]]  # [x, y], or [x, y, low, high]
    starts: NotRequired[list[float]]  # the first step of each point's stretch, if the line is thinned
    statistic: NotRequired[str]  # what y is, of a stretch
    missing: NotRequired[list[Span]]  # the steps without a value
    breaks: NotRequired[list[int]]  # the points that follow such a step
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
    by_step: bool  # whether that axis is the runs' progress
    runs: list[int]  # those that it shows


class Bar(TypedDict):
    run: Run
    share: float  # of the longest bar
    text: str


class BarChart(TypedDict):
    title: str
    bars: dict[str, list[Bar]]  # by phase
    runs: list[int]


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
            self.curve(
                run,
                run.series[key],
                label=" · ".join(filter(None, (self._name(run), label))) or title,
                colour=run.index if several_runs or len(labels) == 1 else index,
                dash=index if several_runs else 0,
                peak=peak,
            )
            for run in self.runs
            for index, (key, label) in enumerate(labels.items())
            if run.series[key]
        ]
        return self.chart(title, lines, unit, ", ".join(key for key in labels if key != title))

    def by_part(
        self, title: str, run: Run, parts: Mapping[str, Series], unit: str, *, peak: bool = False
    ) -> LineChart | None:
        """Draws a line for each part of one run: a phase or a task. A part's place in `parts` is its colour."""
        lines = [
            self.curve(run, series, label=part, colour=index, peak=peak)
            for index, (part, series) in enumerate(parts.items())
            if series
        ]
        return self.chart(title, lines, unit, self._name(run))

    def chart(self, title: str, lines: list[Curve], unit: str, caption: str) -> LineChart | None:
        if not lines:
            return None
        runs = sorted({line["run"] for line in lines})
        return LineChart(title=title, caption=caption, unit=unit, lines=lines, x=self.x_title, by_step=True, runs=runs)

    def bars(
        self,
        title: str,
        phases: Sequence[Mapping[str, Series]],
        figure: Callable[[Iterable[float]], float],
        text: Callable[[float, float], str],
    ) -> BarChart | None:
        """Draws a `figure` of each run's values by phase. `text` labels a bar, given that and the sum of the run's."""
        values = [{phase: figure(series.values) for phase, series in each.items() if series} for each in phases]
        longest = max((value for each in values for value in each.values()), default=0) or 1
        rows = {
            phase: [
                Bar(run=run, share=each[phase] / longest, text=text(each[phase], sum(each.values())))
                for run, each in zip(self.runs, values, strict=True)
                if phase in each
            ]
            for phase in dict.fromkeys(phase for each in phases for phase in each)
            if any(phase in each for each in values)
        }
        runs = sorted({bar["run"].index for bars in rows.values() for bar in bars})
        return BarChart(title=title, bars=rows, runs=runs) if rows else None

    def curve(self, run: Run, series: Series, *, label: str, colour: int, dash: int = 0, peak: bool = False) -> Curve:
        """Returns a series as a line, which is broken where it has no value.

        A long one is cut into stretches. Each gives [last step, mean or peak, least, most], so that no spike is lost.
        """
        line = Curve(run=run.index, label=label, colour=colour, dash=dash, points=[])
        if len(series) <= self.points:
            line["points"] = [[step, *rounded([value])] for step, value in series]
        else:
            width = math.ceil(len(series) / self.points)
            line["starts"] = list(series.steps[::width])
            line["statistic"] = "most" if peak else "mean"
            for start in range(0, len(series), width):
                values = series.values[start : start + width]
                middle = max(values) if peak else sum(values) / len(values)
                last_step = series.steps[start + len(values) - 1]
                line["points"].append([last_step, *rounded([middle, min(values), max(values)])])
        if series.missing:
            steps = [point[0] for point in line["points"]]
            line["missing"] = spans(series.missing, self.points)
            line["breaks"] = sorted({bisect.bisect(steps, step) for step in series.missing} - {0, len(steps)})
        return line

    def _name(self, run: Run) -> str:
        """Returns the run's name, where there are others to tell it from."""
        return run.name if len(self.runs) > 1 else ""


def spans(steps: Sequence[float], most: int) -> list[Span]:
    """Gives each step a span of its own, or joins neighbours if there would be more than `most`."""
    if len(steps) <= most:
        return [(step, step, 1) for step in steps]
    width = steps[-1] // most + 1
    joined = (list(each) for _, each in itertools.groupby(steps, lambda step: step // width))
    return [(each[0], each[-1], len(each)) for each in joined]


def rounded(values: Iterable[float]) -> list[float]:
    """Keeps six significant digits, which shortens the page."""
    return [float(f"{value:.6g}") for value in values]
