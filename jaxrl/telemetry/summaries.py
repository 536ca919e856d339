"""Turns groups and updates into what is logged. A new metric goes here, and into the table in docs/runs.md."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING

import numpy as np

from jaxrl.data.supervised.saved_responses import token_fields
from jaxrl.data.supervised.types import MarkedTokens
from jaxrl.data.text import text_of
from jaxrl.data.types import Message, ToolSchema
from jaxrl.learner.loss import Metrics as UpdateSums
from jaxrl.learner.packing import Batch, computed_tokens
from jaxrl.rollout.collection import Collection
from jaxrl.rollout.types import Attempt, Group
from jaxrl.samplers.types import Sequence as TokenSequence
from jaxrl.telemetry.metrics import Metrics, Response

if TYPE_CHECKING:  # slow to import
    from transformers import PreTrainedTokenizerBase

_MESSAGE_KEYS = ("role", "content", "reasoning_content", "tool_calls", "tool_call_id")


def response_metrics(groups: Sequence[Group]) -> Metrics:
    """Summarises the groups' rewards, errors and lengths."""
    trajectories = [attempt.trajectory for group in groups for attempt in group.attempts]
    sequences = [sequence for trajectory in trajectories for sequence in trajectory.sequences]
    scores = [score for group in groups for score in group.scores]
    lengths = [trajectory.length for trajectory in trajectories]
    parts = {
        f"reward/parts/{name}": _mean(score.parts[name] for score in scores if name in score.parts)
        for name in sorted({name for score in scores for name in score.parts})
    }
    return {
        "reward/mean": _mean(score.reward for score in scores),
        "reward/accuracy": _mean(score.correct for score in scores),
        "reward/errors": len(trajectories) - len(scores),
        "response/episode_errors": sum(len(group.failures) for group in groups),
        "response/episode_timeouts": sum(group.timeouts for group in groups),
        **parts,
        "response/length": fmean(lengths),
        "response/max_length": max(lengths),
        "response/sequences": len(sequences) / len(trajectories),
        "response/truncated": fmean(trajectory.truncated for trajectory in trajectories),
        "tokens/sampled": sum(int(np.count_nonzero(sequence.written)) for sequence in sequences),
    }


def task_metrics(collection: Collection, tasks: Iterable[str]) -> Metrics:
    """Summarises each task's groups. One that had none has no reward."""
    metrics: Metrics = {}
    for task in tasks:
        groups = [group for group in collection.sampled if group.problem.task == task]
        scores = [score for group in groups for score in group.scores]
        metrics[f"task/{task}/reward"] = _mean(score.reward for score in scores)
        metrics[f"task/{task}/accuracy"] = _mean(score.correct for score in scores)
        metrics[f"task/{task}/length"] = _mean(length for group in groups for length in group.lengths)
        metrics[f"task/{task}/groups"] = sum(group.problem.task == task for group in collection.kept)
        metrics[f"task/{task}/drawn"] = len(groups)
    return metrics


def collection_metrics(collection: Collection, step: int) -> Metrics:
    """Summarises a step's groups. Rewards and lengths cover all that was sampled, so that no filter biases them."""
    ages = [step - 1 - min(attempt.trajectory.versions[0] for attempt in group.attempts) for group in collection.kept]
    return {
        **response_metrics(collection.sampled),
        "groups/kept": len(collection.kept),
        "groups/filtered": len(collection.filtered),
        "groups/uniform": len(collection.uniform),
        "groups/failed": len(collection.failed),
        "groups/surplus": len(collection.surplus),
        "groups/aborted": collection.aborted,
        "groups/refills": collection.refills,
        "staleness/mean": _mean(ages),
        "staleness/max": max(ages, default=None),
    }


@dataclass(frozen=True)
class _Updates:
    """What the train step returned for each of a step's updates. Most values are sums over tokens."""

    each: Sequence[UpdateSums]

    def mean(self, name: str) -> float:
        return fmean(float(update[name]) for update in self.each)

    def total(self, name: str) -> float:
        return float(sum(update[name] for update in self.each))

    def per_token(self, name: str, count: str = "tokens") -> float | None:
        """Divides a sum by the number of tokens that it ran over. None if there were none."""
        tokens = sum(update[count] for update in self.each)
        return float(sum(update[name] for update in self.each) / tokens) if tokens else None


def update_metrics(batches: Sequence[Batch[np.ndarray]], sums: Sequence[UpdateSums]) -> Metrics:
    """Summarises a step's mini-batches, and the `sums` that the train step returned for each update."""
    updates = _Updates(sums)
    names = list(sums[0])
    any_tokens = updates.total("tokens") > 0
    packed = sum(int(np.count_nonzero(batch.micro.real)) for batch in batches)
    places = sum(map(computed_tokens, batches))
    metrics: Metrics = {
        "loss": updates.mean("loss"),
        "grad_norm": updates.mean("grad_norm"),
        "learning_rate": float(batches[0].learning_rate),
        "skipped_updates": sum(not np.isfinite(each["grad_norm"] + each.get("critic/grad_norm", 0)) for each in sums),
        "entropy": updates.per_token("entropy"),
        "tokens/packed": packed,
        "tokens/padding": 1 - packed / places if places else None,
        "micro_batches": sum(int(batch.count) for batch in batches),
    }
    if "gap" in names:  # the tokens were sampled
        metrics["clip_fraction"] = updates.per_token("clipped") if "clipped" in names else None
        metrics["mismatch/mean_logprob_gap"] = updates.per_token("gap")
        metrics["mismatch/max_logprob_gap"] = max(float(each["max_gap"]) for each in sums) if any_tokens else None
    for name in names:
        if name.startswith(("mismatch/", "distill/", "objective/")):
            metrics[name] = updates.per_token(name)
    if "kl" in names:
        metrics["kl"] = updates.per_token("kl")
        metrics["kl_coef"] = float(batches[0].kl_coef)
    if "expert_tokens" in names:
        load = np.sum([each["expert_tokens"] for each in sums], axis=0)  # [layers, experts]
        metrics["moe/max_load"] = float((load.max(1) / load.mean(1)).max()) if any_tokens else None
        metrics["moe/idle_experts"] = float((load == 0).mean()) if any_tokens else None
    if "critic/loss" in names:
        metrics |= _critic_metrics(updates)
    return metrics


def _critic_metrics(updates: _Updates) -> Metrics:
    """Summarises the critic's updates. Its values are from before them, so of responses that it has not seen."""

    def mean(name: str) -> float:
        return updates.per_token(f"critic/{name}", "critic/tokens") or 0.0

    any_tokens = updates.total("critic/tokens") > 0
    return_variance = mean("return^2") - mean("return") ** 2
    error_variance = mean("error^2") - mean("error") ** 2
    return {
        "critic/loss": updates.mean("critic/loss"),
        "critic/grad_norm": updates.mean("critic/grad_norm"),
        "critic/clip_fraction": mean("clipped") if any_tokens else None,
        "critic/value": mean("return") - mean("error") if any_tokens else None,
        "critic/explained_variance": 1 - error_variance / return_variance if return_variance > 1e-6 else None,
    }


def step_records(
    collection: Collection, tokenizer: "PreTrainedTokenizerBase", step: int, *, with_tokens: bool = False
) -> list[Response]:
    """Returns the lines of a step's file in `trajectories/`: one for each response that was trained on or dropped."""
    statuses = [
        *(("trained", group) for group in collection.kept),
        *(("dropped_filtered", group) for group in collection.filtered),
        *(("dropped_uniform", group) for group in collection.uniform),
        *(("dropped_episode_error" if each.failures else "dropped_reward_error", each) for each in collection.failed),
        *(("dropped_aborted", group) for group in collection.slow),
    ]
    records: list[Response] = []
    for status, group in statuses:
        records += response_records([group], tokenizer, {"step": step, "status": status}, with_tokens=with_tokens)
    return records


def response_records(
    groups: Iterable[Group],
    tokenizer: "PreTrainedTokenizerBase",
    labels: Mapping[str, object],
    *,
    with_tokens: bool = False,
) -> Iterator[Response]:
    """Yields a record for each of the groups' episodes, starting with `labels`."""
    for group in groups:
        problem = group.problem
        shared = {**labels, "draw": group.draw, "row": problem.index, "prompt": text_of(tokenizer, problem.tokens)}
        if problem.task:
            shared["task"] = problem.task
        for sample, attempt in enumerate(group.attempts):
            record = {**shared, "sample": sample, **_attempt_record(attempt, problem.answer, tokenizer)}
            record |= _prompt_fields(attempt.trajectory.prompt or problem.messages, problem.tools)
            if with_tokens:
                record |= token_fields(map(_marked, attempt.trajectory.sequences), tokenizer)
            yield record
        for sample, failure in enumerate(group.failures, len(group.attempts)):
            yield {**shared, "sample": sample, "error": failure}


def _attempt_record(attempt: Attempt, answer: str, tokenizer: "PreTrainedTokenizerBase") -> Response:
    trajectory = attempt.trajectory
    record: dict[str, object] = {
        "response": attempt.text,
        "answer": answer,
        "length": trajectory.length,
        "finish_reason": trajectory.sequences[-1].finish_reason,
        "versions": trajectory.versions,
    }
    if trajectory.prompt is not None:
        record["prompt"] = text_of(tokenizer, trajectory.sequences[0].prompt)
    if score := attempt.score:
        record |= {"reward": score.reward, "correct": score.correct, "parts": score.parts}
        if score.turn_rewards:
            record["turn_rewards"] = score.turn_rewards
    else:
        record["error"] = attempt.error
    if len(attempt.messages) > 1 or any("tool_calls" in message for message in attempt.messages):
        record["messages"] = attempt.messages
    if len(trajectory.sequences) > 1:
        record["sequences"] = [text_of(tokenizer, sequence.response) for sequence in trajectory.sequences]
    return record


def _prompt_fields(messages: list[Message], tools: list[ToolSchema]) -> dict[str, object]:
    """What another chat template needs to render the prompt. A row's further keys, which need not be JSON, stay out."""
    plain = [{key: message[key] for key in _MESSAGE_KEYS if key in message} for message in messages]
    return {"prompt_messages": plain} | ({"tools": json.loads(json.dumps(tools, default=str))} if tools else {})


def _marked(sequence: TokenSequence) -> MarkedTokens:
    written = np.concatenate([np.zeros(len(sequence.prompt), bool), sequence.written])
    return MarkedTokens(np.concatenate([sequence.prompt, sequence.response]), written)


def _mean(values: Iterable[float]) -> float | None:
    values = list(values)
    try:
        return fmean(values) if values else None
    except OverflowError:  # of the sum of a user's huge numbers
        return sum(value / len(values) for value in values)
