"""Figures with their spread, and the Markdown table of them."""

from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

from benchmarks.cpu import Cpu


class Line(NamedTuple):
    work: str
    ours: str
    against: str = ""  # a peer's figure, or a limit
    ratio: str = ""
    target: str = ""
    met: bool | None = None  # None where there is a target but no figure for it
    hardware: str = ""  # if it is not this machine's CPU


def spread(values: Sequence[float], form: str, unit: str = "", centre: float | None = None) -> str:
    """The mean, or `centre`, and the range of the repeats: `12.3 s (12.1 to 12.6)`."""
    text = f"{fmean(values) if centre is None else centre:{form}}{unit}"
    return f"{text} ({min(values):{form}} to {max(values):{form}})" if len(values) > 1 else text


def ratio(above: Sequence[float], below: Sequence[float]) -> tuple[float, str]:
    """The ratio of the means. Its range is that of the pairs, since repeat i is the same work on both sides."""
    value = fmean(above) / fmean(below)
    return value, spread([a / b for a, b in zip(above, below, strict=True)], ".2f", "x", value)


def markdown(lines: Iterable[Line], cpu: Cpu, *, smoke: bool) -> str:
    def verdict(line: Line) -> str:
        if not line.target:
            return ""
        if line.met is None:
            return "unmeasured"
        return "smoke test" if smoke else "met" if line.met else "**missed**"

    rows = [("Work", "On", "jaxrl", "Against", "Ratio", "Target", "Verdict"), ("---",) * 7]
    rows += [(line.work, line.hardware or cpu.instructions, *line[1:5], verdict(line)) for line in lines]
    return "\n".join([f"CPU: {cpu}", "", *(f"| {' | '.join(row)} |" for row in rows)])
