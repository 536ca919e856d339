"""The gated delta rule for one token of each sequence.

Its cost is that of moving the states. XLA gathers them into a copy and scatters that back, so on an accelerator a
kernel updates each where it lies, with one read and one write, and passes over the idle slots.
"""

from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Ref
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float

from jaxrl.kernels.linear.chunks import Tokens
from jaxrl.kernels.paged.types import PagedBatch
from jaxrl.parallel.sharding import Layout

_VMEM_BYTES = 32 * 2**20

States = Float[Array, "states heads key_dim value_dim"]
_Result = tuple[Float[Array, "slots heads value_dim"], States]
T = TypeVar("T")


class _Step(NamedTuple, Generic[T]):
    """In float32. `q` and `k` are [slots, heads, key_dim], and the rest [slots, heads, value_dim]."""

    q: T
    k: T
    v: T
    decay: T  # 0 at a sequence's first token
    beta: T


def decode(tokens: Tokens, batch: PagedBatch, states: States, layout: Layout) -> _Result:
    """Returns the outputs, which are arbitrary for idle slots, and the new states. Runs on one device's arrays."""
    q, k, v, log_decay, beta = (x.astype(jnp.float32) for x in tokens)
    q, k = (jnp.repeat(x, v.shape[1] // x.shape[1], axis=1) for x in (q, k))
    decay = jnp.where(batch.positions[:, None] > 0, jnp.exp(log_decay), 0)
    if layout.fused_on_gpu:
        from jaxrl.kernels.gpu.delta_rule import update

        return update(states, jnp.where(batch.live, batch.states, -1), q, k, v, decay, beta)
    step = _Step(q, k, v, *(jnp.broadcast_to(x[..., None], v.shape) for x in (decay, beta)))
    if layout.platform == "tpu":
        return _on_tpu(step, batch, states, layout.interpret)
    old = states.at[batch.states].get(mode="promise_in_bounds")
    out, new = _update(old, q[..., None], k[..., None], *(x[:, :, None] for x in step[2:]))
    return out[:, :, 0], states.at[jnp.where(batch.live, batch.states, len(states))].set(new, mode="drop")


def _update(
    state: Float[Array, "*heads key_dim value_dim"],
    q: Float[Array, "*heads key_dim 1"],
    k: Float[Array, "*heads key_dim 1"],
    v: Float[Array, "*heads 1 value_dim"],
    decay: Float[Array, "*heads 1 value_dim"],
    beta: Float[Array, "*heads 1 value_dim"],
) -> tuple[Float[Array, "*heads 1 value_dim"], Float[Array, "*heads key_dim value_dim"]]:
    state = decay * state
    state += k * (beta * (v - (state * k).sum(-2, keepdims=True)))
    return (state * q).sum(-2, keepdims=True), state


def _on_tpu(step: _Step, batch: PagedBatch, states: States, interpret: bool) -> _Result:
    """A step of the grid takes all heads of one live slot."""
    live_first = jnp.argsort(~batch.live, stable=True).astype(jnp.int32)
    live_count = batch.live.sum(dtype=jnp.int32)
    # A grid has at least one step. An idle slot's leaves a state as it is.
    live = batch.live[:, None, None]
    step = _Step(step.q.mT, step.k.mT, step.v, jnp.where(live, step.decay, 1), jnp.where(live, step.beta, 0))

    def kernel(_slots_ref: Ref, _places_ref: Ref, old_ref: Ref, refs: _Step, out_ref: Ref, new_ref: Ref) -> None:
        for head in range(states.shape[1]):
            one = slice(head, head + 1)
            q, k = (ref[:, one] for ref in refs[:2])
            out_ref[one, :], new_ref[head] = _update(old_ref[head], q, k, *(ref[one, :] for ref in refs[2:]))

    def by_slot(x: Array) -> pl.BlockSpec:
        return pl.BlockSpec((None, *x.shape[1:]), lambda i, slots, places: (slots[i], 0, 0))

    own_state = pl.BlockSpec((None, *states.shape[1:]), lambda i, slots, places: (places[i], 0, 0, 0))
    return pl.pallas_call(
        kernel,
        out_shape=tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (step.v, states)),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(jnp.maximum(live_count, 1),),
            in_specs=[own_state, jax.tree.map(by_slot, step)],
            out_specs=(by_slot(step.v), own_state),
        ),
        input_output_aliases={2: 1},
        compiler_params=pltpu.CompilerParams(dimension_semantics=("arbitrary",), vmem_limit_bytes=_VMEM_BYTES),
        interpret=interpret,
        name="delta_rule_decoding",
    )(live_first, batch.states[live_first], states, step)
