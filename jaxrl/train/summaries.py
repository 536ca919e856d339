"""Turns groups and updates into what is logged. docs/runs.md lists the keys."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from jaxrl.rollout.groups import Collection
from jaxrl.rollout.types import Group
from jaxrl.train.packing import Batch


def response_metrics(groups: Sequence[Group]) -> dict[str, Any]:
    attempts = [attempt for group in groups for attempt in group.attempts]
    scores = [score for group in groups for score in group.scores]
    lengths = [attempt.trajectory.length for attempt in attempts]
    parts = sorted({name for score in scores for name in score.parts})
    return {
        "reward/mean": _mean(score.reward for score in scores),
        "reward/accuracy": _mean(score.correct for score in scores),
        "reward/errors": len(attempts) - len(scores),
        **{f"reward/parts/{name}": _mean(s.parts[name] for s in scores if name in s.parts) for name in parts},
        "response/length": fmean(lengths),
        "response/max_length": max(lengths),
        "response/truncated": fmean(attempt.trajectory.truncated for attempt in attempts),
        "tokens/sampled": sum(lengths),
    }


def collection_metrics(collection: Collection) -> dict[str, Any]:
    """Rewards and lengths cover all that was sampled, so that dynamic sampling does not bias them."""
    counts = {f"groups/{name}": len(getattr(collection, name)) for name in ("kept", "uniform", "failed", "surplus")}
    return response_metrics(collection.sampled) | counts | {"groups/refills": collection.refills}


def update_metrics(batches: Sequence[Batch], updates: Sequence[dict[str, Any]]) -> dict[str, Any]:
    def per_token(name: str) -> float | None:
        return float(sum(update[name] for update in updates) / tokens) if tokens else None

    tokens = sum(update["tokens"] for update in updates)
    packed, places = sum(int(b.micro.real.sum()) for b in batches), sum(b.micro.real[: b.count].size for b in batches)
    metrics = {
        "loss": fmean(float(update["loss"]) for update in updates),
        "grad_norm": fmean(float(update["grad_norm"]) for update in updates),
        "learning_rate": float(batches[0].learning_rate),
        "skipped_updates": sum(not np.isfinite(update["grad_norm"]) for update in updates),
        "entropy": per_token("entropy"),
        "clip_fraction": per_token("clipped"),
        "mismatch/mean_logprob_gap": per_token("gap"),
        "mismatch/max_logprob_gap": max(float(update["max_gap"]) for update in updates) if tokens else None,
        "tokens/packed": packed,
        "tokens/padding": 1 - packed / places if places else None,
        "micro_batches": sum(int(batch.count) for batch in batches),
    }
    if "kl" in updates[0]:
        metrics["kl"] = per_token("kl")
    if "expert_tokens" in updates[0]:
        load = np.sum([update["expert_tokens"] for update in updates], axis=0)
        metrics["moe/max_load"] = float((load.max(1) / load.mean(1)).max()) if tokens else None
        metrics["moe/idle_experts"] = float((load == 0).mean()) if tokens else None
    return metrics


def response_records(groups: Iterable[Group], tokenizer: Any, **common: Any) -> Iterator[dict[str, Any]]:
    for group in groups:
        problem = group.problem
        shared = {
            **common,
            "draw": group.draw,
            "row": problem.index,
            "prompt": tokenizer.decode(problem.tokens.tolist()),
        }
        for sample, attempt in enumerate(group.attempts):
            score, trajectory = attempt.score, attempt.trajectory
            outcome = (
                {"reward": score.reward, "correct": score.correct, "parts": score.parts}
                if score
                else {"error": attempt.error}
            )
            yield shared | {
                "sample": sample,
                "response": attempt.text,
                "answer": problem.answer,
                "length": trajectory.length,
                "finish_reason": trajectory.sequences[-1].finish_reason,
                **outcome,
            }


def _mean(values: Iterable[float]) -> float | None:
    values = list(values)
    return fmean(values) if values else None
