"""Draws the next token of each slot, with each slot's own temperature, top-k and top-p."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax


def choose_tokens(
    logits: jax.Array, keys: jax.Array, temperature: jax.Array, top_k: jax.Array, top_p: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the tokens and their log-probabilities, taken after temperature and before truncation.

    Temperature 0 is greedy, and reports the log-probability at temperature 1.
    """
    greedy = temperature == 0
    scaled = logits / jnp.where(greedy, 1, temperature)[:, None]
    scaled -= scaled.max(1, keepdims=True)
    mass = jnp.exp(scaled)
    truncating = (greedy | (top_k > 0) | (top_p < 1)).any()
    kept = lax.cond(truncating, truncate, lambda mass, *_: mass, mass, jnp.where(greedy, 1, top_k), top_p)
    tokens = jax.vmap(_draw)(keys, kept)
    return tokens, jnp.take_along_axis(scaled, tokens[:, None], 1)[:, 0] - jnp.log(mass.sum(1))


def truncate(mass: jax.Array, top_k: jax.Array, top_p: jax.Array) -> jax.Array:
    """Zeroes all but the `top_k` largest of each row, then all but the fewest that hold `top_p` of the rest."""
    count = jnp.where(top_k > 0, top_k, mass.shape[1])
    mass = _keep_largest(mass, lambda kept: kept.sum(1) >= count)
    wanted = jnp.where(top_p < 1, top_p * mass.sum(1), jnp.inf)
    return _keep_largest(mass, lambda kept: (mass * kept).sum(1) >= wanted)


def _keep_largest(mass: jax.Array, enough: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """Finds the highest cut that keeps enough, without sorting: floats in [0, 1] order as their 30 low bits do."""
    bits = lax.bitcast_convert_type(mass, jnp.int32)

    def try_bit(i: jax.Array, cut: jax.Array) -> jax.Array:
        higher = cut | (1 << (29 - i))
        return jnp.where(enough(bits >= higher[:, None]), higher, cut)

    return jnp.where(bits >= lax.fori_loop(0, 30, try_bit, jnp.zeros(len(mass), jnp.int32))[:, None], mass, 0)


def _draw(key: jax.Array, mass: jax.Array) -> jax.Array:
    """Picks a block, then a token in it: the same distribution, for far fewer random numbers."""
    blocks = mass.reshape(-1, math.gcd(len(mass), 256))
    first, second = jax.random.split(key)
    block = jax.random.categorical(first, jnp.log(blocks.sum(1)), mode="high")
    return block * blocks.shape[1] + jax.random.categorical(second, jnp.log(blocks[block]), mode="high")
