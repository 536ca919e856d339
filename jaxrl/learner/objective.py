"""The policy's loss on one micro-batch, put together from `jaxrl.losses` as the settings say."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxrl import losses
from jaxrl.config import Config, ImportanceConfig
from jaxrl.config.values import FunctionSpec, function_name, is_user_function
from jaxrl.errors import UserError
from jaxrl.learner.packing import Batch, MicroBatch
from jaxrl.rollout.limits import limits
from jaxrl.user_code import describe_error, load_function

Metrics = dict[str, jax.Array]


class Tokens(NamedTuple):
    """What an objective gets. Each array is [tokens], with many sequences end to end."""

    logprobs: jax.Array
    old_logprobs: jax.Array
    sampler_logprobs: jax.Array
    reference_logprobs: jax.Array | None
    advantages: jax.Array
    entropy: jax.Array
    mask: jax.Array
    sequences: jax.Array  # the number of each token's sequence
    sequence_count: int


def loss_sums(
    config: Config, batch: Batch, micro: MicroBatch, logprobs: jax.Array, entropy: jax.Array, exact: Metrics
) -> Metrics:
    """`loss` is still to be divided. `exact` holds the KL to the `reference` and the `teacher`, where it is exact."""
    algorithm, mask = config.algorithm, micro.loss_mask
    current = lax.stop_gradient(logprobs)
    old = current if micro.old_logprobs is None else jnp.where(batch.on_policy, current, micro.old_logprobs)
    gap = jnp.where(mask, jnp.abs(old - micro.sampler_logprobs), 0)
    logged = {"tokens": jnp.ones(mask.shape), "entropy": entropy, "gap": gap}

    advantages = batch.advantages[micro.trajectory] if micro.advantages is None else micro.advantages
    if micro.teacher_logprobs is not None:
        towards_teacher = losses.distillation_advantages(old, micro.teacher_logprobs)
        advantages, logged["distill/kl"] = advantages + config.distill.coef * towards_teacher, -towards_teacher
    count = sequence_count(config, batch)
    tokens = Tokens(
        logprobs,
        old,
        micro.sampler_logprobs,
        micro.reference_logprobs,
        advantages,
        entropy,
        mask,
        micro.sequence,
        count,
    )
    loss, more = _objective(config)(tokens)
    logged |= more

    kept, rejected = mask, jnp.zeros_like(batch.lengths)
    if importance_level(config) != "none":
        weights, outside, logged["mismatch/kl"] = importance(config, micro, old, count)
        loss *= weights
        logged["mismatch/masked" if config.importance.action == "mask" else "mismatch/clipped"] = outside
        if config.importance.action == "mask":
            kept, rejected = mask & ~outside, rejected.at[micro.trajectory].add(mask & outside)
    if config.kl.coef:
        in_loss = config.kl.placement == "loss"
        logged["kl"] = (
            exact["reference"] if "reference" in exact else sampled_kl(config, micro, logprobs if in_loss else old)
        )
        loss += batch.kl_coef * logged["kl"] if in_loss else 0
    if "teacher" in exact:
        logged["distill/kl"] = exact["teacher"]
        loss += config.distill.coef * exact["teacher"]
    if algorithm.entropy_coef:
        loss -= algorithm.entropy_coef * entropy

    # A trajectory of one sequence lies whole in one micro-batch. For others, its rejected tokens are counted first.
    weights, _ = token_weights(config, batch, rejected if batch.rejected is None else batch.rejected)
    sums = masked_sums(logged, mask) | masked_sums({"loss": loss * weights[micro.trajectory]}, kept)
    return sums | {"max_gap": gap.max(), "rejected": rejected}


def masked_sums(per_token: Mapping[str, jax.Array], mask: jax.Array) -> Metrics:
    return {name: jnp.where(mask, value, 0).sum(dtype=jnp.float32) for name, value in per_token.items()}


def token_weights(config: Config, batch: Batch, rejected: Any = 0) -> tuple[jax.Array, jax.Array]:
    budget = limits(config, 0).budget
    return losses.token_weights(batch.lengths - rejected, config.algorithm.reduction, budget=budget)


def sequence_count(config: Config, batch: Batch) -> int:
    return len(batch.lengths) * limits(config, 0).sequences


def sampled_kl(config: Config, micro: MicroBatch, logprobs: jax.Array) -> jax.Array:
    estimate = {"k1": losses.kl_k1, "k2": losses.kl_k2, "k3": losses.kl_k3}[config.kl.estimator]
    return estimate(logprobs, micro.reference_logprobs, clamp=config.kl.clamp)


def importance_level(config: Config) -> str:
    level, asked = config.importance.level, config.importance != ImportanceConfig()
    return level if level != "auto" else "token" if config.rollout.max_staleness or asked else "none"


def masks_tokens(config: Config) -> bool:
    return importance_level(config) != "none" and config.importance.action == "mask"


def importance(config: Config, micro: MicroBatch, old: jax.Array, count: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each token's weight, whether that was out of bounds, and its own w - log w - 1."""
    settings, log_ratio = config.importance, old - micro.sampler_logprobs
    if pool := {"sequence": losses.sequence_mean, "product": losses.sequence_sum}.get(importance_level(config)):
        log_ratio = pool(log_ratio, micro.loss_mask, micro.sequence, count)
    weights, outside = losses.importance_weights(
        log_ratio, low=settings.low, high=settings.high, action=settings.action
    )
    return weights, outside, losses.kl_k3(micro.sampler_logprobs, old)


def needs_every_response(config: Config) -> bool:
    """Otherwise a response with no advantage adds nothing but its length, and can skip the model."""
    algorithm = config.algorithm
    extra_terms = config.kl.coef or algorithm.entropy_coef or config.distill.teacher or config.critic.enabled
    return bool(masks_tokens(config) or extra_terms or algorithm.whiten or is_user_function(algorithm.objective))


def check_objective(config: Config) -> None:
    """Traces the objective on shapes alone, so that a user's mistake shows before the model is loaded."""

    def attempt(x: jax.Array) -> Any:
        return _objective(config)(Tokens(x, x, x, x if config.kl.coef else None, x, x, x > 0, x.astype(jnp.int32), 2))

    jax.eval_shape(attempt, jax.ShapeDtypeStruct((8,), jnp.float32))


def _objective(config: Config) -> Callable[[Tokens], tuple[jax.Array, Metrics]]:
    algorithm = config.algorithm
    if is_user_function(algorithm.objective):
        return partial(_users, algorithm.objective, algorithm.objective_args)

    def built_in(t: Tokens) -> tuple[jax.Array, Metrics]:
        arrays, clips = (t.logprobs, t.old_logprobs, t.advantages), (algorithm.clip_low, algorithm.clip_high)
        options: dict[str, Any] = dict(zip(("clip_low", "clip_high"), clips, strict=True))
        if algorithm.objective == "cispo":
            loss, clipped = losses.cispo(*arrays, **options)
        elif algorithm.objective == "gspo":
            sequences = (t.mask, t.sequences, t.sequence_count)
            loss, clipped = losses.gspo_surrogate(*arrays, *sequences, **options, dual_clip=algorithm.dual_clip)
        else:
            loss, clipped = losses.clipped_surrogate(*arrays, **options, dual_clip=algorithm.dual_clip)
        return loss, {"clipped": clipped}

    return built_in


def _users(name: FunctionSpec, args: dict[str, Any], tokens: Tokens) -> tuple[jax.Array, Metrics]:
    function = load_function(name)
    try:
        result = function(tokens, **args)
    except Exception as error:
        raise UserError(f"algorithm.objective {function_name(name)} failed: {describe_error(error, name)}") from None
    parts = dict(result) if isinstance(result, Mapping) else {"loss": result}
    if "loss" not in parts or any(getattr(x, "shape", None) != tokens.mask.shape for x in parts.values()):
        raise UserError(
            f"algorithm.objective {function_name(name)} must return a loss for each token, or a dict of `loss` and "
            "other such arrays. algorithm.reduction averages them. Of the pair that a function in jaxrl.losses "
            "returns, take the first."
        )
    return parts.pop("loss"), {f"objective/{key}": value for key, value in parts.items()}
