"""Accuracy and pass@k on held-out problems."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from jaxrl.data.types import Problem
from jaxrl.errors import Stopped
from jaxrl.rollout.groups import GroupRunner
from jaxrl.rollout.types import Group
from jaxrl.telemetry.metrics import Metrics, Response, number
from jaxrl.telemetry.summaries import response_metrics, response_records

log = logging.getLogger("jaxrl")

# Metrics that training has too, with their names there.
_AS_IN_TRAINING = {
    "reward_mean": "reward/mean",
    "reward_errors": "reward/errors",
    "episode_errors": "response/episode_errors",
    "episode_timeouts": "response/episode_timeouts",
    "length": "response/length",
    "truncated": "response/truncated",
}


@dataclass(frozen=True)
class Evaluation:
    """One held-out set, and what runs it."""

    name: str  # empty for `data.eval`
    runner: GroupRunner
    problems: Sequence[Problem]


@dataclass(frozen=True)
class Evaluator:
    """Scores the sampler's weights on each held-out set."""

    sets: Sequence[Evaluation]
    seed: int
    task_weights: Mapping[str, float]  # of a mixture, whose tasks' sets have the tasks' names

    async def run(self, step: int) -> tuple[Metrics, list[Response]]:
        """Returns the metrics and the responses of the weights of `step`, which must have been published."""
        metrics: Metrics = {}
        records: list[Response] = []
        failures = []
        for each in self.sets:
            await each.runner.sampler.ready(step)
            # Every evaluation uses the same random numbers; training, which counts its steps from 1, uses others.
            groups = await each.runner.run(enumerate(each.problems), (self.seed, 0))
            if failure := _check_errors(groups, each.name):
                # From the start, it is a mistake. Later it may be one service's outage, which the other sets outlast.
                failures.append(failure)
                if step == 0 or len(failures) == len(self.sets):
                    raise Stopped(f"Error: {failure}")
                log.warning("No accuracy is logged, because %s", failure)
                continue
            prefix = f"eval/{each.name}/" if each.name else "eval/"
            metrics |= {prefix + name: value for name, value in _metrics(groups, each.runner.samples).items()}
            labels = {"step": step, "set": each.name} if each.name else {"step": step}
            records += response_records(groups, each.runner.chat.tokenizer, labels)
        return self._of_tasks(metrics) | metrics, records

    def _of_tasks(self, metrics: Metrics) -> Metrics:
        """Each task's accuracy, and the tasks' means by weight, which stand for the whole mixture."""
        weights = {each.name: self.task_weights[each.name] for each in self.sets if each.name in self.task_weights}
        summary: Metrics = {f"task/{name}/eval_accuracy": metrics.get(f"eval/{name}/accuracy") for name in weights}
        for key in ("accuracy", "reward_mean", "length"):
            known = {name: weight for name, weight in weights.items() if metrics.get(f"eval/{name}/{key}") is not None}
            if known == weights and any(known.values()):
                summary[f"eval/{key}"] = fmean(
                    [number(metrics, f"eval/{name}/{key}") for name in known], known.values()
                )
        return summary


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a correct one (arXiv 2107.03374)."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def _check_errors(groups: Sequence[Group], name: str) -> str:
    """Warns of failed episodes and rewards. If nothing else is left, it returns why instead."""
    errors = [error for group in groups for error in (*group.errors, *group.failures)]
    if not errors:
        return ""
    what = "episode" if any(group.failures for group in groups) else "reward"
    if not any(group.scores for group in groups):
        where = f"the evaluation on {name}" if name else "the evaluation"
        return f"the {what} failed on every response of {where}. The first: {errors[0]}"
    log.warning("The %s failed on %d response(s), which count as wrong. The first: %s", what, len(errors), errors[0])
    return ""


def _metrics(groups: Sequence[Group], samples: int) -> Metrics:
    correct_counts = [sum(group.correct) for group in groups]
    metrics: Metrics = {"accuracy": fmean(correct_counts) / samples, "problems": len(groups)}
    powers_of_two = {2**i for i in range(samples.bit_length())}
    for k in sorted(powers_of_two | {samples}):
        metrics[f"pass@{k}"] = fmean(pass_at_k(samples, correct, k) for correct in correct_counts)
    summary = response_metrics(groups)
    return metrics | {name: summary[key] for name, key in _AS_IN_TRAINING.items()}
