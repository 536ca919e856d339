"""Accuracy and pass@k on held-out problems."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from jaxrl.data.types import Problem
from jaxrl.errors import Stopped
from jaxrl.rollout.groups import GroupRunner
from jaxrl.rollout.types import Group
from jaxrl.telemetry.summaries import response_metrics, response_records

log = logging.getLogger("jaxrl")


@dataclass(frozen=True)
class Evaluation:
    name: str  # empty for `data.eval`
    runner: GroupRunner
    problems: Sequence[Problem]


@dataclass(frozen=True)
class Evaluator:
    sets: Sequence[Evaluation]
    seed: int

    async def run(self, step: int) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """Returns the metrics and the responses of the published weights of `step`."""
        metrics, records = dict[str, Any](), list[dict[str, Any]]()
        for each in self.sets:
            await each.runner.sampler.ready(step)
            # Every evaluation uses the same random numbers; training, which counts its steps from 1, uses others.
            groups = await each.runner.run(enumerate(each.problems), (self.seed, 0))
            prefix, label = (f"eval/{each.name}/", {"set": each.name}) if each.name else ("eval/", {})
            metrics |= {prefix + name: value for name, value in _metrics(groups, each.runner.samples).items()}
            records += response_records(groups, each.runner.chat.tokenizer, step=step, **label)
        return metrics, records


def _metrics(groups: Sequence[Group], n: int) -> dict[str, Any]:
    if errors := [error for group in groups for error in (*group.errors, *group.failures)]:
        what = "episode" if any(group.failures for group in groups) else "reward"
        if not any(group.scores for group in groups):
            raise Stopped(f"Error: the {what} failed on every response of the evaluation. The first: {errors[0]}")
        log.warning(
            "The %s failed on %d response(s), which count as wrong. The first: %s", what, len(errors), errors[0]
        )
    correct = [sum(score.correct for score in group.scores) for group in groups]
    metrics = {"accuracy": fmean(correct) / n}
    for k in sorted({2**i for i in range(n.bit_length())} | {n}):
        metrics[f"pass@{k}"] = fmean(pass_at_k(n, c, k) for c in correct)
    others = response_metrics(groups)
    for name in (
        "reward/mean",
        "reward/errors",
        "response/episode_errors",
        "response/episode_timeouts",
        "response/length",
        "response/truncated",
    ):
        metrics[name.removeprefix("response/").replace("/", "_")] = others[name]
    return metrics


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a correct one (arXiv 2107.03374)."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)
