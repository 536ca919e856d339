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
from jaxrl.train.summaries import response_metrics

log = logging.getLogger("jaxrl")


@dataclass(frozen=True)
class Evaluator:
    runner: GroupRunner
    problems: Sequence[Problem]
    seed: int

    async def run(self) -> tuple[dict[str, Any], list[Group]]:
        """Every evaluation uses the same random numbers; training, which counts its steps from 1, uses others."""
        groups = await self.runner.run(enumerate(self.problems), (self.seed, 0))
        if errors := [error for group in groups for error in group.errors]:
            if not any(group.scores for group in groups):
                raise Stopped(f"Error: the reward failed on every response of the evaluation. The first: {errors[0]}")
            log.warning(
                "The reward failed on %d response(s), which count as wrong. The first: %s", len(errors), errors[0]
            )
        n, correct = self.runner.samples, [sum(score.correct for score in group.scores) for group in groups]
        metrics = {"accuracy": fmean(correct) / n}
        for k in sorted({2**i for i in range(n.bit_length())} | {n}):
            metrics[f"pass@{k}"] = fmean(pass_at_k(n, c, k) for c in correct)
        others = response_metrics(groups)
        for name in ("reward/mean", "reward/errors", "response/length", "response/truncated"):
            metrics[name.removeprefix("response/").replace("/", "_")] = others[name]
        return {f"eval/{name}": value for name, value in metrics.items()}, groups


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a correct one (arXiv 2107.03374)."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)
