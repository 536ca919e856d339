"""The types of what a run logs. docs/runs.md lists the keys."""

from collections.abc import Mapping

Metrics = dict[str, int | float | None]  # None where a step has nothing to measure
Line = Mapping[str, int | float | str | None]  # of metrics.jsonl: `step`, the metrics, and the label `memory/margin`
Response = Mapping[str, object]  # a line of a file in trajectories/


def number(line: Line, key: str) -> int | float:
    """Returns a metric that this line must have."""
    value = number_or_none(line, key)
    if value is None:
        raise KeyError(key)
    return value


def number_or_none(line: Line, key: str) -> int | float | None:
    """Returns a metric, or None if the line has no number for it."""
    value = line.get(key)
    return None if isinstance(value, str) else value
