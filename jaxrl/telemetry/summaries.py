"""Turns groups and updates into what is logged. docs/runs.md lists the keys."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from jaxrl.data.text import text_of
from jaxrl.learner.packing import Batch
from jaxrl.rollout.collection import Collection
from jaxrl.rollout.types import Group


def response_metrics(groups: Sequence[Group]) -> dict[str, Any]:
    attempts = [attempt for group in groups for attempt in group.attempts]
    scores = [score for group in groups for score in group.scores]
    lengths = [attempt.trajectory.length for attempt in attempts]
    parts = sorted({name for score in scores for name in score.parts})
    return {
        "reward/mean": _mean(score.reward for score in scores),
        "reward/accuracy": _mean(score.correct for score in scores),
        "reward/errors": len(attempts) - len(scores),
        "response/episode_errors": sum(len(group.failures) for group in groups),
        "response/episode_timeouts": sum(group.timeouts for group in groups),
        **{f"reward/parts/{name}": _mean(s.parts[name] for s in scores if name in s.parts) for name in parts},
        "response/length": fmean(lengths),
        "response/max_length": max(lengths),
        "response/sequences": fmean(len(attempt.trajectory.sequences) for attempt in attempts),
        "response/truncated": fmean(attempt.trajectory.truncated for attempt in attempts),
        "tokens/sampled": sum(int(np.count_nonzero(s.loss_mask)) for a in attempts for s in a.trajectory.sequences),
    }


def collection_metrics(collection: Collection, step: int) -> dict[str, Any]:
    """Rewards and lengths cover all that was sampled, so that dynamic sampling does not bias them."""
    counts = {f"groups/{name}": len(getattr(collection, name)) for name in ("kept", "uniform", "failed", "surplus")}
    ages = [step - 1 - min(attempt.trajectory.versions[0] for attempt in group.attempts) for group in collection.kept]
    others = {"groups/aborted": collection.aborted, "groups/refills": collection.refills}
    staleness = {"staleness/mean": _mean(ages), "staleness/max": max(ages, default=None)}
    return response_metrics(collection.sampled) | counts | others | staleness


def update_metrics(batches: Sequence[Batch], updates: Sequence[dict[str, Any]]) -> dict[str, Any]:
    def per_token(name: str, count: str = "tokens") -> Any:
        tokens = sum(update[count] for update in updates)
        return float(sum(update[name] for update in updates) / tokens) if tokens else None

    def mean(name: str) -> float:
        return fmean(float(update[name]) for update in updates)

    any_tokens, names = per_token("tokens"), list(updates[0])
    packed = sum(int(np.count_nonzero(batch.micro.real)) for batch in batches)
    places = sum(batch.micro.real[: batch.count].size for batch in batches)
    metrics = {
        "loss": mean("loss"),
        "grad_norm": mean("grad_norm"),
        "learning_rate": float(batches[0].learning_rate),
        "skipped_updates": sum(not np.isfinite(u["grad_norm"] + u.get("critic/grad_norm", 0)) for u in updates),
        "entropy": per_token("entropy"),
        "clip_fraction": per_token("clipped") if "clipped" in names else None,
        "mismatch/mean_logprob_gap": per_token("gap"),
        "mismatch/max_logprob_gap": max(float(update["max_gap"]) for update in updates) if any_tokens else None,
        "tokens/packed": packed,
        "tokens/padding": 1 - packed / places if places else None,
        "micro_batches": sum(int(batch.count) for batch in batches),
        **{name: per_token(name) for name in names if name.startswith(("mismatch/", "distill/", "objective/"))},
    }
    if "kl" in names:
        metrics |= {"kl": per_token("kl"), "kl_coef": float(batches[0].kl_coef)}
    if "expert_tokens" in names:
        load = np.sum([update["expert_tokens"] for update in updates], axis=0)
        metrics["moe/max_load"] = float((load.max(1) / load.mean(1)).max()) if any_tokens else None
        metrics["moe/idle_experts"] = float((load == 0).mean()) if any_tokens else None
    if "critic/loss" in names:
        own = {name.removeprefix("critic/"): per_token(name, "critic/tokens") for name in names if "critic/" in name}
        spread = own["tokens"] and own["return^2"] - own["return"] ** 2
        metrics |= {
            "critic/loss": mean("critic/loss"),
            "critic/grad_norm": mean("critic/grad_norm"),
            "critic/clip_fraction": own["clipped"],
            "critic/value": own["tokens"] and own["return"] - own["error"],
            # Of the values from before this step's updates, so on responses that the critic has not seen.
            "critic/explained_variance": 1 - (own["error^2"] - own["error"] ** 2) / spread
            if (spread or 0) > 1e-6
            else None,
        }
    return metrics


def step_records(collection: Collection, tokenizer: Any, step: int) -> list[dict[str, Any]]:
    fates = [("trained", group) for group in collection.kept] + [("dropped_uniform", g) for g in collection.uniform]
    fates += [("dropped_episode_error" if g.failures else "dropped_reward_error", g) for g in collection.failed]
    fates += [("dropped_aborted", group) for group in collection.slow]
    return [record for fate, group in fates for record in response_records([group], tokenizer, step=step, status=fate)]


def response_records(groups: Iterable[Group], tokenizer: Any, **common: Any) -> Iterator[dict[str, Any]]:
    for group in groups:
        problem = group.problem
        shared = {
            **common,
            "draw": group.draw,
            "row": problem.index,
            "prompt": text_of(tokenizer, problem.tokens),
        }
        for sample, attempt in enumerate(group.attempts):
            score, trajectory, several = attempt.score, attempt.trajectory, attempt.trajectory.sequences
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
                "versions": trajectory.versions,
                **outcome,
                **({"sequences": [text_of(tokenizer, s.response) for s in several]} if len(several) > 1 else {}),
            }
        for sample, failure in enumerate(group.failures, len(group.attempts)):
            yield shared | {"sample": sample, "error": failure}


def _mean(values: Iterable[float]) -> float | None:
    values = list(values)
    return fmean(values) if values else None
