"""Sends each token to its experts over the expert axis and brings the results back. No token is dropped.

Buffers hold a little more than an even share for each peer. When routing is more uneven than that, the exchange
repeats until every token is served, so memory never depends on the routing. It needs only a plain all-to-all.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from jaxrl.parallel.sharding import round_up

HEADROOM = 1.25  # a buffer's size, over an even share

# Applies this device's experts to rows sorted by expert, given the number of rows of each.
RunExperts = Callable[[Float[Array, "rows width"], Int[Array, " local_experts"]], Float[Array, "rows width"]]


def mix_experts(
    x: Float[Array, "tokens width"],
    routes: Int[Array, "tokens top_k"],
    gates: Float[Array, "tokens top_k"],
    run_experts: RunExperts,
    local_experts: int,
    *,
    differentiable: bool = True,
) -> Float[Array, "tokens width"]:
    """sum_k gates[t, k] * expert[routes[t, k]](x[t]). Runs inside `shard_map`."""
    peers = lax.axis_size("expert")
    tokens, top_k = routes.shape
    choices = routes.reshape(-1)

    def combine(results: Array) -> Array:
        return (results.reshape(tokens, top_k, -1).astype(jnp.float32) * gates[..., None]).sum(1)

    if peers == 1:
        return combine(_run_sorted(x, choices, run_experts, local_experts)).astype(x.dtype)

    # Each choice joins the queue for the peer that holds its expert. A round sends `capacity` of each queue.
    capacity = min(len(choices), round_up(math.ceil(HEADROOM * len(choices) / peers), 8))
    peer = choices // local_experts
    by_peer = jnp.argsort(peer, stable=True)
    queue_lengths = _count(peer, peers)
    queue_starts = jnp.cumsum(queue_lengths) - queue_lengths
    place_in_queue = jnp.argsort(by_peer) - queue_starts[peer]

    def exchange(round_number: Int[Array, ""] | int) -> Array:
        places = round_number * capacity + jnp.arange(capacity)
        is_filled = places < queue_lengths[:, None]
        # The choice in each slot of the buffer, and its inverse. Past the end means none.
        sent = jnp.where(is_filled, jnp.take(by_peer, queue_starts[:, None] + places, mode="clip"), len(choices))
        sent = sent.reshape(-1)
        is_sent = place_in_queue // capacity == round_number
        slot = jnp.where(is_sent, peer * capacity + place_in_queue % capacity, len(sent))
        expert = (choices % local_experts).at[sent].get(mode="fill", fill_value=local_experts)
        results = _run_sorted(_all_to_all(_permute(x, sent, slot)), _all_to_all(expert), run_experts, local_experts)
        return combine(_permute(_all_to_all(results), slot, sent))

    def zeros() -> Array:
        return jnp.zeros(x.shape, jnp.float32)

    # All devices of a replica take the same number of rounds, since each round has collectives in it.
    longest_queue = lax.pmax(queue_lengths.max(), ("data", "expert", "context"))

    if not differentiable:
        # A decoding pass has few tokens and many peers, so the rounds that it might need far outnumber those it does.
        needed = (longest_queue + capacity - 1) // capacity
        return lax.fori_loop(0, needed, lambda number, total: total + exchange(number), zeros()).astype(x.dtype)

    @jax.checkpoint
    def exchange_if_needed(round_number: Int[Array, ""]) -> Array:
        return lax.cond(round_number * capacity < longest_queue, exchange, lambda _: zeros(), round_number)

    rounds = jnp.arange(math.ceil(len(choices) / capacity))
    total, _ = lax.scan(lambda total, number: (total + exchange_if_needed(number), None), zeros(), rounds)
    return total.astype(x.dtype)


def _count(values: Int[Array, " values"], kinds: int) -> Int[Array, " {kinds}"]:
    """How often each number below `kinds` occurs."""
    return (values[:, None] == jnp.arange(kinds)).sum(0)


def _all_to_all(x: Shaped[Array, " slots *rest"]) -> Shaped[Array, " slots *rest"]:
    return lax.all_to_all(x, "expert", 0, 0, tiled=True)


def _run_sorted(
    x: Float[Array, "tokens width"], expert: Int[Array, " rows"], run_experts: RunExperts, local_experts: int
) -> Float[Array, "rows width"]:
    """Sorts the rows by expert, runs the experts, and restores the order. Each token has rows / tokens rows."""
    order = jnp.argsort(expert, stable=True)
    inverse = jnp.argsort(order)
    return _permute(run_experts(_permute(x, order, inverse), _count(expert, local_experts)), inverse, order)


@jax.custom_vjp
def _permute(
    x: Float[Array, "rows width"], source: Int[Array, " taken"], destination: Int[Array, " repeated"]
) -> Float[Array, "taken width"]:
    """Repeats each row of `x` until there are `len(destination)`, and takes the rows at `source`; 0 past the end.

    `destination` is the inverse of `source`, so the gradient is a gather too, where autodiff would scatter.
    """
    return x.at[source // (len(destination) // len(x))].get(mode="fill", fill_value=0)


def _permute_forward(x: Array, source: Array, destination: Array) -> tuple[Array, Array]:
    return _permute(x, source, destination), destination.reshape(len(x), -1)


def _permute_backward(destination: Array, d_out: Array) -> tuple[Array, None, None]:
    return d_out.at[destination].get(mode="fill", fill_value=0).sum(1), None, None


_permute.defvjp(_permute_forward, _permute_backward)
