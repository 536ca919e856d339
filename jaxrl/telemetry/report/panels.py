"""Which charts the page has, under which headings. docs/runs.md lists the keys."""

import re
from collections.abc import Iterator

from jaxrl.telemetry.report.charts import Chart, Charts, Curve, rounded
from jaxrl.telemetry.report.phases import memory_charts, time_charts
from jaxrl.telemetry.report.run import Run
from jaxrl.telemetry.report.tasks import task_charts
from jaxrl.telemetry.report.texts import counted

MOST_OTHER_METRICS = 100
MOST_POINTS = 400  # of a line; fewer where more than six runs share the page
_FEWEST_POINTS = 50

_CONDITION_KEYS = ("delay_frames", "score", "score_low", "score_high")


def panels(runs: list[Run]) -> dict[str, list[Chart]]:
    """Returns the charts of some runs of one kind, by heading, and notes on each run what they leave out."""
    kind = runs[0].kind
    points = max(_FEWEST_POINTS, MOST_POINTS * 6 // max(6, len(runs)))
    charts = Charts(runs, "decisions" if kind == "control" else "step", points)
    made = {"language": _language, "supervised": _supervised, "control": _control}[kind](charts)
    made |= {"Time": time_charts(charts), "Memory": memory_charts(charts)}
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
            run.notes.append(f"Not drawn: {counted(len(missing), 'other metric')}, from {missing[0]} on.")
    return {heading: [chart for chart in each if chart] for heading, each in made.items() if any(each)}


def evaluation_sets(runs: list[Run], figure: str = "accuracy") -> dict[str, str]:
    """Returns the key of each set's `figure`, by the set's name. `data.eval` has an empty name."""
    matches = (re.fullmatch(f"eval/(?:(.+)/)?{figure}", key) for run in runs for key in run.series)
    return dict(sorted((match[1] or "", match[0]) for match in matches if match))


def _language(charts: Charts) -> dict[str, list[Chart | None]]:
    sets = evaluation_sets(list(charts.runs))
    charts.shown |= {key.removesuffix("accuracy") + "problems" for key in sets.values()}  # in the summary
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


def _supervised(charts: Charts) -> dict[str, list[Chart | None]]:
    sets = evaluation_sets(list(charts.runs), "loss")
    charts.shown |= {key.removesuffix("loss") + size for key in sets.values() for size in ("examples", "tokens")}
    return {
        "Learning": [
            charts.lines("Loss", {"loss": "training", "eval/loss": "held-out"}, "nats"),
            *(charts.lines(f"Loss on {name or 'the held-out set'}", key, "nats") for name, key in sets.items()),
        ],
        "Data": [
            charts.lines("Examples", {"examples/trained": "trained on", "examples/dropped": "dropped"}),
            charts.lines("Tokens", {"tokens/packed": "all", "tokens/trained": "in the loss"}),
            charts.lines("Padding", "tokens/padding", "%"),
        ],
        "Stability": [
            charts.lines("Gradient norm", "grad_norm"),
            charts.lines("Learning rate", "learning_rate"),
            charts.lines("Entropy", "entropy", "nats"),
        ],
    }


def _control(charts: Charts) -> dict[str, list[Chart | None]]:
    scores: list[Chart | None] = []
    labels = {"score/recent": "mean of recent games", "game/score": "games"}
    for game in dict.fromkeys(str(run.settings.get("env.game")) for run in charts.runs):  # games differ in scale
        runs = [run for run in charts.runs if str(run.settings.get("env.game")) == game]
        training: list[Curve] = [
            charts.curve(run, run.series[key], label=f"{run.name} · {label}", colour=run.index)
            | {"faint": key == "game/score"}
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
            latency["by_step"] = False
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
    line = charts.curve(run, scores, label=run.name, colour=run.index)
    if len(scores) > charts.points:
        return line
    low = dict(run.series["eval/train/score_low"])
    high = dict(run.series["eval/train/score_high"])
    points = [[step, *rounded([score, low.get(step, score), high.get(step, score)])] for step, score in scores]
    return line | {"points": points, "intervals": True}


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
    line = Curve(run=run.index, colour=run.index, intervals=True, label="", points=[])
    if fixed := sorted(point for name, point in points.items() if name.startswith("fixed_")):
        yield line | {"label": f"{run.name} · fixed", "points": fixed}
    for shape, name in enumerate(sorted(name for name in points if not name.startswith("fixed_")), 1):
        yield line | {"label": f"{run.name} · {name}", "points": [points[name]], "shape": shape}
