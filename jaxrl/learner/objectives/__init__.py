"""The policy-gradient objectives that `algorithm.objective` chooses from.

Each built-in one is a file in this folder, named as the setting names it, with a function `objective`. To add one,
write its file and add its name to those that `jaxrl.config.conflicts` accepts, and perhaps to `PER_TOKEN`.
"""

import importlib
import pkgutil
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxrl.config import AlgorithmConfig, Config
from jaxrl.config.values import function_name
from jaxrl.errors import UserError
from jaxrl.user_code import describe_error, load_function

BUILT_IN = tuple(module.name for module in pkgutil.iter_modules(__path__))
# Those that never look at another token, and so can run inside the head, a tile of tokens at a time.
PER_TOKEN = ("ppo", "cispo")

# Each token's loss, and named values whose means over the loss tokens are logged.
LossAndMetrics = tuple[Shaped[Array, " tokens"], dict[str, Shaped[Array, " tokens"]]]


class Tokens(NamedTuple):
    """The input of an objective: one micro-batch, with many sequences end to end."""

    logprobs: Float[Array, " tokens"]  # has a gradient
    old_logprobs: Float[Array, " tokens"]  # the policy's, before the step's first update
    sampler_logprobs: Float[Array, " tokens"]
    reference_logprobs: Float[Array, " tokens"] | None  # None without a sampled KL
    advantages: Float[Array, " tokens"]
    entropy: Float[Array, " tokens"]  # has a gradient
    mask: Bool[Array, " tokens"]  # the loss tokens
    sequences: Int[Array, " tokens"]  # the number of each token's sequence
    sequence_count: int  # above every such number


def apply_objective(tokens: Tokens, algorithm: AlgorithmConfig) -> LossAndMetrics:
    """Runs the objective that `algorithm` names, whether it is built in or the user's."""
    if algorithm.objective in BUILT_IN:
        return importlib.import_module(f"{__name__}.{algorithm.objective}").objective(tokens, algorithm)
    return _apply_user_objective(tokens, algorithm)


def check_objective(config: Config) -> None:
    """Traces the objective on shapes alone, so that a user's mistake shows before the model is loaded."""

    def run(values: Float[Array, " tokens"]) -> LossAndMetrics:
        tokens = Tokens(
            logprobs=values,
            old_logprobs=values,
            sampler_logprobs=values,
            reference_logprobs=values if config.kl.coef else None,
            advantages=values,
            entropy=values,
            mask=values > 0,
            sequences=values.astype(jnp.int32),
            sequence_count=2,
        )
        return apply_objective(tokens, config.algorithm)

    jax.eval_shape(run, jax.ShapeDtypeStruct((8,), jnp.float32))


def _apply_user_objective(tokens: Tokens, algorithm: AlgorithmConfig) -> LossAndMetrics:
    name = function_name(algorithm.objective)
    function = load_function(algorithm.objective)
    try:
        result = function(tokens, **algorithm.objective_args)
    except Exception as error:
        raise UserError(f"algorithm.objective {name} failed: {describe_error(error, algorithm.objective)}") from None
    arrays = dict(result) if isinstance(result, Mapping) else {"loss": result}
    if "loss" not in arrays or any(getattr(array, "shape", None) != tokens.mask.shape for array in arrays.values()):
        raise UserError(
            f"algorithm.objective {name} must return a loss for each token, or a dict of `loss` and other such arrays. "
            "algorithm.reduction averages them. Of the pair that a function in jaxrl.losses returns, take the first."
        )
    loss = arrays.pop("loss")
    return loss, {f"objective/{key}": array for key, array in arrays.items()}
