"""Sends each token to its experts over the expert axis and brings the results back. No token is dropped.

Buffers hold a little more than an even share for each peer. When routing is more uneven than that, the exchange
repeats until every token is served, so memory never depends on the routing. It needs only a plain all-to-all.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxrl.parallel.sharding import round_up

_HEADROOM = 1.25

# Applies this device's experts to rows sorted by expert, given the number of rows of each.
Experts = Callable[[jax.Array, jax.Array], jax.Array]


def mix_experts(
    x: jax.Array,
    routes: jax.Array,
    gates: jax.Array,
    experts: Experts,
    local_experts: int,
    *,
    differentiable: bool = True,
) -> jax.Array:
    """sum_k gates[t, k] * expert[routes[t, k]](x[t]). Runs inside `shard_map`."""
    peers, (tokens, top_k) = lax.axis_size("expert"), routes.shape
    choices = routes.reshape(-1)

    def combine(results: jax.Array) -> jax.Array:
        return (results.reshape(tokens, top_k, -1).astype(jnp.float32) * gates[..., None]).sum(1)

    if peers == 1:
        return combine(_run_sorted(x, choices, experts, local_experts)).astype(x.dtype)

    capacity = min(len(choices), round_up(math.ceil(_HEADROOM * len(choices) / peers), 8))
    peer = choices // local_experts
    order, sizes = jnp.argsort(peer, stable=True), _count(peer, peers)
    starts = jnp.cumsum(sizes) - sizes
    rank = jnp.argsort(order) - starts[peer]  # each choice's place in the queue for its peer

    def exchange(turn: jax.Array | int) -> jax.Array:
        queued = turn * capacity + jnp.arange(capacity)
        sent = jnp.where(queued < sizes[:, None], jnp.take(order, starts[:, None] + queued, mode="clip"), len(choices))
        sent = sent.reshape(-1)
        slot = jnp.where(rank // capacity == turn, peer * capacity + rank % capacity, len(sent))
        expert = (choices % local_experts).at[sent].get(mode="fill", fill_value=local_experts)
        results = _run_sorted(_swap(_move(x, sent, slot)), _swap(expert), experts, local_experts)
        return combine(_move(_swap(results), slot, sent))

    # All devices of a replica take the same branch: each has collectives in it.
    longest_queue = lax.pmax(sizes.max(), ("data", "expert", "context"))

    @jax.checkpoint
    def overflow(turn: jax.Array) -> jax.Array:
        return lax.cond(turn * capacity < longest_queue, exchange, lambda _: jnp.zeros(x.shape, jnp.float32), turn)

    if not differentiable:
        # A decoding pass has few tokens and many peers, so the turns that it might need far outnumber those it does.
        needed = (longest_queue + capacity - 1) // capacity
        nothing = jnp.zeros(x.shape, jnp.float32)
        return lax.fori_loop(0, needed, lambda turn, total: total + exchange(turn), nothing).astype(x.dtype)

    turns = jnp.arange(math.ceil(len(choices) / capacity))
    total = lax.scan(lambda total, turn: (total + overflow(turn), None), jnp.zeros(x.shape, jnp.float32), turns)[0]
    return total.astype(x.dtype)


def _count(values: jax.Array, kinds: int) -> jax.Array:
    return (values[:, None] == jnp.arange(kinds)).sum(0)


def _swap(x: jax.Array) -> jax.Array:
    return lax.all_to_all(x, "expert", 0, 0, tiled=True)


def _run_sorted(x: jax.Array, expert: jax.Array, experts: Experts, local_experts: int) -> jax.Array:
    order = jnp.argsort(expert, stable=True)
    place = jnp.argsort(order)
    return _move(experts(_move(x, order, place), _count(expert, local_experts)), place, order)


@jax.custom_vjp
def _move(x: jax.Array, source: jax.Array, destination: jax.Array) -> jax.Array:
    """Repeats each row of `x` until there are `len(destination)`, and takes the rows at `source`; 0 past the end.

    `destination` is the inverse of `source`, so the gradient is a gather too, where autodiff would scatter.
    """
    return x.at[source // (len(destination) // len(x))].get(mode="fill", fill_value=0)


def _move_forward(x: jax.Array, source: jax.Array, destination: jax.Array) -> tuple[jax.Array, jax.Array]:
    return _move(x, source, destination), destination.reshape(len(x), -1)


def _move_backward(destination: jax.Array, d_out: jax.Array) -> tuple[Any, ...]:
    return d_out.at[destination].get(mode="fill", fill_value=0).sum(1), None, None


_move.defvjp(_move_forward, _move_backward)
