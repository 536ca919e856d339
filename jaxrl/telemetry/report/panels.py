"""Which charts the page has, under which headings. docs/runs.md lists the keys."""

import re
from collections.abc import Iterator

from jaxrl.telemetry.report.charts import Chart, Charts, Curve, rounded
from jaxrl.telemetry.report.run import Run, Series
from jaxrl.telemetry.report.tasks import task_charts

MOST_OTHER_METRICS = 100
MOST_POINTS = 400  # of a line; fewer where more than six runs share the page
_FEWEST_POINTS = 50

_PHASES = ("initializing", "weight_sync", "rollout", "reference_logprob", "actor_update", "validation", "checkpoint")
_CONDITION_KEYS = ("delay_frames", "score", "score_low", "score_high")
_MEMORIES = {"peak_mib": "Device memory", "allocator_peak_mib": "Allocator memory", "host_peak_mib": "Host memory"}


def panels(runs: list[Run]) -> dict[str, list[Chart]]:
    """Returns the charts of some runs of one kind, by heading, and notes on each run what they leave out."""
    control = runs[0].kind == "control"
    points = max(_FEWEST_POINTS, MOST_POINTS * 6 // max(6, len(runs)))
    charts = Charts(runs, "decisions" if control else "step", points)
    made = _control(charts) if control else _language(charts)
    made |= {"Time": _time(charts), "Memory": _memory(charts)}
    others = [key for key in charts.logged() if key not in charts.shown]
    made["Other metrics"] = [charts.lines(key, key) for key in others[:MOST_OTHER_METRICS]]
    for run in runs:
        longest = max(map(len, run.series.values()), default=0)
        if longest > charts.points:
            run.notes.append(
                f"Lines of over {charts.points} points (the longest has {longest:,}) show the mean of each stretch, or "
                "the most for a peak, with a band from the least value to the most."
            )
        if missing := [key for key in others[MOST_OTHER_METRICS:] if run.series[key]]:
            run.notes.append(f"{len(missing):,} other metrics, from {missing[0]} on, are not drawn.")
    return {heading: [chart for chart in each if chart] for heading, each in made.items() if any(each)}


def evaluation_sets(runs: list[Run]) -> dict[str, str]:
    """Returns the key of each set's accuracy, by the set's name. `data.eval` has an empty name."""
    matches = (re.fullmatch(r"eval/(?:(.+)/)?accuracy", key) for run in runs for key in run.series)
    return dict(sorted((match[1] or "", match[0]) for match in matches if match))


def _language(charts: Charts) -> dict[str, list[Chart | None]]:
    sets = evaluation_sets(list(charts.runs))
    return {
        "Learning": [
            charts.lines("Reward", "reward/mean"),
            charts.lines("Training accuracy", "reward/accuracy", "%"),
            *(charts.lines(f"Accuracy on {name or 'the evaluation set'}", key, "%") for name, key in sets.items()),
        ],
        "Tasks": task_charts(charts),
        "Curriculum": [
            charts.lines("Problems", {"curriculum/solved": "always solved", "curriculum/failed": "always failed"}, "%"),
            charts.lines("Draws skipped", "curriculum/skipped"),
        ],
        "Responses": [
            charts.lines("Length", {"response/length": "mean", "response/max_length": "longest"}, "tokens"),
            charts.lines("Cut off", {"response/truncated": "training", "eval/truncated": "evaluation"}, "%"),
            charts.lines("Entropy", "entropy", "nats"),
        ],
        "Stability": [
            charts.lines("Mean log-probability gap", "mismatch/mean_logprob_gap", "nats"),
            charts.lines("Largest log-probability gap", "mismatch/max_logprob_gap", "nats", peak=True),
            charts.lines("Gradient norm", "grad_norm"),
        ],
    }


def _control(charts: Charts) -> dict[str, list[Chart | None]]:
    scores: list[Chart | None] = []
    labels = {"score/recent": "mean of recent games", "game/score": "games"}
    for game in dict.fromkeys(str(run.settings.get("env.game")) for run in charts.runs):  # games differ in scale
        runs = [run for run in charts.runs if str(run.settings.get("env.game")) == game]
        training = [
            Curve(
                label=f"{run.name} · {label}",
                colour=run.colour,
                faint=key == "game/score",
                points=charts.thin(run.series[key]),
            )
            for key, label in labels.items()
            for run in runs
            if run.series[key]
        ]
        evaluation = [_with_intervals(run, charts) for run in runs if run.series["eval/score"]]
        conditions = [line for run in runs for line in _against_latency(run)]
        caption = "latest evaluation of all conditions; 95% intervals"
        latency = charts.chart(f"{game}: score against latency", conditions, "", caption)
        if latency:
            latency["x"] = "mean delay in frames"
            latency["end"] = 0
        scores += [
            charts.chart(f"{game}: score in training", training, "", "whole games"),
            charts.chart(f"{game}: score in evaluation", evaluation, "", "under the training latency; 95% intervals"),
            latency,
        ]
    details = r"eval/.+/(score_low|score_high|delay_frames|games)"
    charts.shown |= {*labels, "eval/score", *(key for key in charts.logged() if re.fullmatch(details, key))}
    return {
        "Learning": scores,
        "Stability": [
            charts.lines("Entropy", "entropy", "nats"),
            charts.lines("Policy lag", {"policy_lag/mean": "mean", "policy_lag/max": "most"}),
            charts.lines("Gradient norm", "grad_norm"),
        ],
    }


def _with_intervals(run: Run, charts: Charts) -> Curve:
    """Draws the evaluation score, with its intervals unless the line has to be thinned."""
    scores = run.series["eval/score"]
    if len(scores) > charts.points:
        return Curve(label=run.name, colour=run.colour, points=charts.thin(scores))
    low = dict(run.series["eval/train/score_low"])
    high = dict(run.series["eval/train/score_high"])
    points = [[step, *rounded([score, low.get(step, score), high.get(step, score)])] for step, score in scores]
    return Curve(label=run.name, colour=run.colour, points=points, intervals=True)


def _against_latency(run: Run) -> Iterator[Curve]:
    """Draws the fixed delays as a line, and each other condition as a mark at its mean delay."""
    last_played = {key: each.steps[-1] for key, each in run.series.items() if each and key.endswith("/delay_frames")}
    # Evaluations in the middle of a run may play under the training latency alone.
    in_full = [step for key, step in last_played.items() if key != "eval/train/delay_frames"]
    step = max(in_full or last_played.values(), default=0)
    latest = {key: dict(each).get(step) for key, each in run.series.items() if key.startswith("eval/")}
    points = {}
    for name in (key.removeprefix("eval/").removesuffix("/delay_frames") for key in last_played):
        delay, score, *ends = (latest.get(f"eval/{name}/{key}") for key in _CONDITION_KEYS)
        if delay is not None and score is not None:
            points[name] = rounded([delay, score, *(score if end is None else end for end in ends)])
    if fixed := sorted(point for name, point in points.items() if name.startswith("fixed_")):
        yield Curve(colour=run.colour, intervals=True, label=f"{run.name} · fixed", points=fixed)
    for shape, name in enumerate(sorted(name for name in points if not name.startswith("fixed_")), 1):
        yield Curve(colour=run.colour, intervals=True, label=f"{run.name} · {name}", points=[points[name]], shape=shape)


def _time(charts: Charts) -> list[Chart | None]:
    charts.shown |= {"time/sample", "time/trainer_idle", "time/train", "time/eval"}
    phases = [time_by_phase(run) for run in charts.runs]
    totals = [{phase: sum(series.values) for phase, series in each.items() if series} for each in phases]
    # The first step compiles, and would flatten the rest.
    steady = [
        {phase: Series(s.steps[1:], s.values[1:]) for phase, s in each.items() if phase != "evaluation"}
        for each in phases
    ]
    return [
        charts.bars(
            "Time by phase, in all", totals, lambda part, whole: f"{duration(part)} · {part / (whole or 1):.0%}"
        ),
        *(
            charts.by_part("Time by phase, after the first step", run, each, "seconds")
            for run, each in zip(charts.runs, steady, strict=True)
        ),
        charts.lines("Throughput", "time/tokens_per_second", "tokens/s"),
        charts.lines("Throughput", "time/frames_per_second", "frames/s"),
    ]


def time_by_phase(run: Run) -> dict[str, Series]:
    """Splits `time/step` into parts that add up to it, and adds evaluation, which is outside it."""
    phases = {name: Series() for name in ("waiting for samples", "update", "weight sync", "other")}
    idle, sample, train = (dict(run.series[f"time/{key}"]) for key in ("trainer_idle", "sample", "train"))
    for step, whole in run.series["time/step"]:
        waiting = idle.get(step, 0)
        updating = train.get(step, 0)
        sampling = sample.get(step, waiting)  # includes handing over the weights
        parts = (waiting, updating, sampling - waiting, whole - sampling - updating)
        for series, seconds in zip(phases.values(), parts, strict=True):
            series.add(step, max(0, round(seconds, 6)))
    spent = {name: series for name, series in phases.items() if any(series.values)}
    return spent | {"evaluation": run.series["time/eval"]}


def _memory(charts: Charts) -> list[Chart | None]:
    keys = charts.logged()
    drawn: list[Chart | None] = []
    by_kind: dict[str, list[dict[str, Series]]] = {}  # each run's series, by phase
    for kind, title in _MEMORIES.items():
        prefix = f"memory/{kind}/"
        names = dict.fromkeys([*_PHASES, *(key.removeprefix(prefix) for key in keys if key.startswith(prefix))])
        charts.shown |= {f"memory/{kind}", *(prefix + name for name in names)}
        by_kind[title] = [{name: run.series[prefix + name] for name in names} for run in charts.runs]
        peaks = [{name: max(series.values) for name, series in each.items() if series} for each in by_kind[title]]
        drawn.append(charts.bars(f"{title}, peak by phase", peaks, lambda mib, _: f"{mib:,.0f} MiB"))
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
