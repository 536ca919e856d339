"""Draws the next token of each slot, with each slot's own temperature, top-k and top-p."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Key

_BLOCK = 256  # the vocabulary is searched in two levels: blocks, and the tokens of one block


def choose_tokens(
    logits: Float[Array, "slots vocab"],
    keys: Key[Array, " slots"],
    temperature: Float[Array, " slots"],
    top_k: Int[Array, " slots"],
    top_p: Float[Array, " slots"],
    largest_top_k: int,
) -> tuple[Int[Array, " slots"], Float[Array, " slots"]]:
    """Returns the tokens and their log-probabilities, taken after temperature and before truncation.

    Temperature 0 is greedy, and reports the log-probability at temperature 1. Top-p applies to what top-k leaves.
    """
    greedy = temperature == 0
    scaled = logits / jnp.where(greedy, 1, temperature)[:, None]
    scaled -= scaled.max(1, keepdims=True)
    mass = jnp.exp(scaled)
    kept = mass
    if largest_top_k:
        kept = jnp.where(mass >= _kth_largest(mass, top_k, largest_top_k)[:, None], mass, 0)
    tokens = _draw_from_nucleus(kept, keys, top_p)
    tokens = lax.cond(greedy.any(), lambda: jnp.where(greedy, mass.argmax(1), tokens), lambda: tokens)
    return tokens, _at(scaled, tokens) - jnp.log(mass.sum(1))


def _kth_largest(mass: Float[Array, "slots vocab"], k: Int[Array, " slots"], largest_k: int) -> Float[Array, " slots"]:
    """0 where `k` is 0. The k largest lie in the k blocks with the largest maxima, so only those are sorted."""
    slots, vocab = mass.shape
    blocks = mass.reshape(slots, -1, math.gcd(vocab, _BLOCK))
    _, best = lax.top_k(blocks.max(2), min(largest_k, blocks.shape[1]))
    candidates = jnp.take_along_axis(blocks, best[..., None], axis=1).reshape(slots, -1)
    largest, _ = lax.top_k(candidates, min(largest_k, vocab))
    return jnp.where(k > 0, _at(largest, jnp.clip(k, 1, vocab) - 1), 0)


def _draw_from_nucleus(
    mass: Float[Array, "slots vocab"], keys: Key[Array, " slots"], top_p: Float[Array, " slots"]
) -> Int[Array, " slots"]:
    """Draws from the fewest likeliest tokens that hold `top_p` of the mass, by rejection.

    A token is in that nucleus if the likelier ones hold less than `top_p`. If it is not, the nucleus lies among those,
    and the next draw is from them alone. So a draw is accepted with a chance of at least `top_p`, which then rises.
    """
    total = mass.sum(1)

    def redraw(state: tuple[Array, Array, Bool[Array, " slots"]]) -> tuple[Array, Array, Bool[Array, " slots"]]:
        attempt, tokens, _ = state
        likelier = jnp.where(mass > _at(mass, tokens)[:, None], mass, 0)
        ahead = likelier.sum(1)
        # The likeliest token is always in it, even if `top_p` is so small that it has been rounded to 0.
        rejected = (top_p < 1) & (ahead >= top_p * total) & (ahead > 0)
        fresh = jax.vmap(_draw)(jax.vmap(jax.random.fold_in, (0, None))(keys, attempt), likelier)
        return attempt + 1, jnp.where(rejected, fresh, tokens), rejected

    first = (jnp.int32(2), jax.vmap(_draw)(keys, mass), top_p < 1)  # `split` has used the keys for 0 and 1
    return lax.while_loop(lambda state: state[2].any(), redraw, first)[1]


def _draw(key: Key[Array, ""], mass: Float[Array, " vocab"]) -> Int[Array, ""]:
    """Picks a block, then a token in it: the same distribution, for far fewer random numbers."""
    blocks = mass.reshape(-1, math.gcd(len(mass), _BLOCK))
    first, second = jax.random.split(key)
    block = jax.random.categorical(first, jnp.log(blocks.sum(1)), mode="high")
    return block * blocks.shape[1] + jax.random.categorical(second, jnp.log(blocks[block]), mode="high")


def _at(values: Float[Array, "slots n"], places: Int[Array, " slots"]) -> Float[Array, " slots"]:
    return jnp.take_along_axis(values, places[:, None], axis=1)[:, 0]
