"""Time and memory by phase. A phase has one name, one place and one colour in both."""

from jaxrl.telemetry.report.charts import Chart, Charts
from jaxrl.telemetry.report.run import Run, Series

# The page's name for each phase of memory.csv. Only time has `other` and `data`.
_NAMES = {
    "rollout": "waiting for samples",
    "actor_update": "update",
    "weight_sync": "weight sync",
    "validation": "evaluation",
    "other": "other",
    "reference_logprob": "preparing the update",
    "checkpoint": "checkpoint",
    "initializing": "start-up",
    "data": "waiting for data",
}
_MEMORIES = {"peak_mib": "Device memory", "allocator_peak_mib": "Allocator memory", "host_peak_mib": "Host memory"}


def time_by_phase(run: Run) -> dict[str, Series]:
    """Splits `time/step` into parts that add up to it, and adds evaluation, which is outside it."""
    waited_for, key = ("data", "time/data") if run.kind == "supervised" else ("rollout", "time/trainer_idle")
    phases = {phase: Series() for phase in (waited_for, "actor_update", "weight_sync", "other")}
    idle, sample, train = (dict(run.series[each]) for each in (key, "time/sample", "time/train"))
    for step, whole in run.series["time/step"]:
        waiting = idle.get(step, 0)
        updating = train.get(step, 0)
        sampling = sample.get(step, waiting)  # includes handing over the weights
        parts = (waiting, updating, sampling - waiting, whole - sampling - updating)
        for series, seconds in zip(phases.values(), parts, strict=True):
            series.add(step, max(0, round(seconds, 6)))
    spent = {phase: series for phase, series in phases.items() if any(series.values)}
    return spent | {"validation": run.series["time/eval"]}


def time_charts(charts: Charts) -> list[Chart | None]:
    charts.shown |= {"time/sample", "time/trainer_idle", "time/data", "time/train", "time/eval"}
    totals = []
    by_step = []
    for run in charts.runs:
        phases = time_by_phase(run)
        totals.append(_named(phases))
        # The first step compiles, and would flatten the rest.
        steady = {phase: Series(s.steps[1:], s.values[1:]) for phase, s in phases.items() if phase != "validation"}
        by_step.append(charts.by_part("Time by phase, after the first step", run, _named(steady), "seconds"))
    return [
        charts.bars(
            "Time by phase, in all", totals, sum, lambda part, whole: f"{duration(part)} · {part / (whole or 1):.0%}"
        ),
        *by_step,
        charts.lines("Throughput", "time/tokens_per_second", "tokens/s"),
        charts.lines("Throughput", "time/frames_per_second", "frames/s"),
    ]


def memory_charts(charts: Charts) -> list[Chart | None]:
    logged = charts.logged()
    drawn: list[Chart | None] = []
    by_kind: dict[str, list[dict[str, Series]]] = {}  # each run's series, by phase
    for kind, title in _MEMORIES.items():
        prefix = f"memory/{kind}/"
        keys = {key.removeprefix(prefix): key for key in logged if key.startswith(prefix)}
        charts.shown |= {f"memory/{kind}", *keys.values()}
        by_kind[title] = [_named({phase: run.series[key] for phase, key in keys.items()}) for run in charts.runs]
        drawn.append(charts.bars(f"{title}, peak by phase", by_kind[title], max, lambda mib, _: f"{mib:,.0f} MiB"))
    for index, run in enumerate(charts.runs):
        # JAX takes most of a GPU at the start, so there only the allocator's figure moves.
        title = _MEMORIES["allocator_peak_mib" if run.series["memory/allocator_peak_mib"] else "peak_mib"]
        drawn.append(charts.by_part(f"{title} by phase", run, by_kind[title][index], "MiB", peak=True))
    return drawn


def duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds:.3g} s"


def _named(phases: dict[str, Series]) -> dict[str, Series]:
    """Returns the series by the page's names. A phase that has none gets an empty one, which keeps its place."""
    return {_NAMES.get(phase, phase): phases.get(phase, Series()) for phase in (*_NAMES, *phases)}
